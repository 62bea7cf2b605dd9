"""The window's start, memory, idle load and longest freezes: `python benchmarks/window.py`.

It drives the real window under Xvfb, with 30,000 pictures, 300 runs, a run of 100,000 steps and
500 samples, and a test bench of 500 pictures. Samples and the bench's pictures have 1024 px.
The last part adds an hour of 720p video to the pictures, and plays, splits and cuts it.
A freeze is the longest gap between the beats of a 5 ms timer. The CPU time of that thread is given
too, since other programs on the same cores lengthen only the first.
"""

import contextlib
import functools
import io
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import parser_for, scratch_folder
from impasto.dataset.media.video import encode_mp4
from impasto.dataset.synthetic import paint_sunsets
from impasto.engine.probe.inputs import nominal_settings
from impasto.gui.state.preferences import Preferences, save_preferences
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.runs import events, history
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands
from impasto.runs.testbench.form import BenchForm
from impasto.runs.testbench.grid import lay_out
from impasto.settings.config_file import write_config
from tests.support.footage import shot
from tests.support.publishable import publishable_run
from tests.support.random_captioners import save_tagger
from tests.support.window.driver import PICTURE, Driver, virtual_screen

PARTS = ("start", "pages", "pictures", "runs", "bench", "idle", "work", "video")
SHAPES = ((128, 128), (192, 128), (128, 192))
IDLE_SECONDS = 10
SCENES = ("coffee.png", "chelsea.png", "rocket.jpg", "astronaut.png", "motorcycle_left.png")
SCENE_SECONDS, FPS = 4, 24
SCANNED = r"[\d,]+ pictures (and 1 clip )?in .*"
# In the sidebar's order, each with what it shows once it is filled.
PAGES = {
    "Data": SCANNED,
    "Train": ".*About .* GiB.*",
    "Runs": "Train longer",
    "Test": "Runs and LoRAs",
    "Tools": "Shrink…",
    "System": "Appearance",
}


def write_pictures(folder: Path, count: int) -> None:
    originals = paint_sunsets(folder, min(60, count), SHAPES)
    for number in range(len(originals), count):
        original = originals[number % len(originals)]
        (folder / f"sunset-{number:05}.png").hardlink_to(original)
        (folder / f"sunset-{number:05}.txt").write_text(f"sunset number {number}, in warm light")


def write_video(file: Path, minutes: int) -> None:
    """Encode a few pans over photos once, and repeat their packets."""
    shots = [shot(name, SCENE_SECONDS * FPS, size=(1280, 720)).astype(np.uint8) for name in SCENES]
    loop, seconds = encode_mp4(np.concatenate(shots), FPS), len(SCENES) * SCENE_SECONDS
    with av.open(file, "w") as whole:
        for start in range(0, 60 * minutes, seconds):
            with av.open(io.BytesIO(loop), "r") as source:
                if not start:
                    stream = whole.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        shift = int(start / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        whole.mux(packet)


def write_run(run: RunFolder, steps: int, samples: int, pictures: list[Path]) -> None:
    write_config(run.config, nominal_settings({"train": {"steps": steps}}))
    run.samples.mkdir()
    with run.events.open("wb") as file:
        for event in _events(run, steps, steps * 4 // samples, pictures):
            file.write(events.encode(event))
    history.remember(run)


def _events(run: RunFolder, steps: int, every: int, pictures: list[Path]) -> Iterator[events.Event]:
    yield events.Started(task="train", pid=1, owner=None, backend="cpu", device="CPU")
    yield events.TrainingBegan(step=0, total=steps, plan={})
    for step in range(1, steps + 1):
        loss = random.expovariate(10)
        yield events.Step(step=step, loss=loss, learning_rate=1e-4, gradient_norm=loss, epoch=0)
        if step % every == 0:
            yield events.Validation(step=step, loss=step**-0.1)
            for seed in range(4):
                name = f"step-{step:06}-{seed}.png"
                (run.samples / name).hardlink_to(random.choice(pictures))
                yield events.Sample(step=step, column=str(seed), prompt="", seed=seed, file=name)
    yield events.Ended(outcome="finished")


def fill_bench(form: BenchForm, folder: Path, count: int, pictures: list[Path]) -> None:
    """Ask for a grid whose pictures are all there, so that no engine takes the CPU."""
    folder.mkdir()
    form.add(publishable_run(folder).path)
    (folder / "secret-merge.safetensors").touch()
    form.entries[0].steps, form.strengths, form.shows_base = ["all"], "0.2, 0.4, 0.6, 0.8, 1", False
    form.prompts = [f"sunset number {number}" for number in range(count // 10)]
    form.width = form.height = "1024"
    for cell in (cell for column in lay_out(form) for cell in column.cells):
        cell.file.parent.mkdir(exist_ok=True)
        cell.file.hardlink_to(random.choice(pictures))


def cpu_seconds(window: Driver) -> float:
    times = psutil.Process(window.process.pid).cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def megabytes(window: Driver) -> str:
    return f"{psutil.Process(window.process.pid).memory_info().rss / 1e6:.0f} MB"


def measure_start(display: str, what: str, awaited: str) -> None:
    clock, cpu = [], []
    for _ in range(6):
        began = time.monotonic()
        with Driver(display) as window:
            window.see(awaited)
            clock.append(time.monotonic() - began)
            cpu.append(cpu_seconds(window))
            memory = megabytes(window)
    del clock[0], cpu[0]  # That one compiled the modules.
    seconds = f"{statistics.median(clock):.2f} s ({statistics.median(cpu):.2f} s CPU)"
    print(f"Start, {what}: {seconds}, {memory}")


def measure_idle(window: Driver) -> None:
    for key, (page, awaited) in enumerate(PAGES.items(), start=1):
        window.press(f"ctrl+{key}")
        window.see(awaited, 600)
        time.sleep(3)
        before = cpu_seconds(window)
        time.sleep(IDLE_SECONDS)
        print(f"Idle on {page}: {(cpu_seconds(window) - before) / IDLE_SECONDS:.1%} of a core")


@contextlib.contextmanager
def longest_freeze(window: Driver, what: str) -> Iterator[None]:
    window.ask("longest_block")
    yield
    time.sleep(0.7)
    clock, cpu = window.ask("longest_block")
    print(f"{what:<44}{1000 * clock:5.0f} ms ({1000 * cpu:.0f} ms CPU)")


def measure_pages(window: Driver) -> None:
    """Open each page for the first time, and then again."""
    pages = list(enumerate(PAGES.items(), start=1))
    for verb, order in (("Opening", pages[1:]), ("Returning to", pages)):
        for key, (page, awaited) in order:
            with longest_freeze(window, f"{verb} {page}"):
                window.press(f"ctrl+{key}")
                window.see(awaited, 600)
    with longest_freeze(window, "Changing the theme"):
        window.click("Light")
        time.sleep(1)
    with longest_freeze(window, "Opening Data"):
        window.press("ctrl+1")
        window.see(SCANNED, 600)


def measure_bench(window: Driver) -> None:
    watching = functools.partial(longest_freeze, window)
    window.press("ctrl+4")
    window.see("Generate")
    with watching("Filling the bench's grid"):
        window.click("Generate")
        first = window.see("sunset number 0.*seed.*", 600)
        time.sleep(2)
    with watching("Scrolling the grid"):
        window.scroll(first, 120)
        time.sleep(2)
    picture = window.shown(PICTURE)[-1]
    with watching("A picture's menu, and enlarging it"):
        window.right_click(picture)
        window.click("Enlarge")
        window.see("Close")
        window.press(*["Left", "Up"] * 4)
    window.press("Escape")
    with watching("Publishing from the grid"):
        window.right_click(picture)
        window.click("Publish step .*")
        window.click("Next")
        window.see("Make the folder")
    window.click("Cancel")
    with watching("Listing the runs to add"):
        window.click("Add")
        window.see("A LoRA file…")
    window.press("Escape")


def measure_runs(window: Driver) -> None:
    watching = functools.partial(longest_freeze, window)
    window.press("ctrl+3")
    window.see("Train longer", 600)
    with watching("Scrolling and searching the runs"):
        window.scroll(window.see("History"), 60)
        window.click("Search runs")
        window.type("variant-1")
    with watching("Showing what a run was"):
        window.click("About")
        window.see("Add a note")
        window.click("Settings")
    with watching("Comparing two runs"):
        window.right_click(window.shown(r"variant-1\d*")[1])
        window.click("Compare with run")
        window.see("Steps")
    with watching("Scrolling the samples, and showing all steps"):
        window.click("Samples")
        window.scroll(window.see("seed 1"), 60)
        window.click("All steps")
        time.sleep(3)
    with watching("Zooming a sample"):
        window.click_at(*max(window.shown(PICTURE), key=lambda each: each.x)[1:3])
        window.see("Close")
        window.scroll(window.see(PICTURE), -6)


def measure_pictures(window: Driver) -> None:
    watching = functools.partial(longest_freeze, window)
    window.see("Reading your pictures…")
    with watching("Scanning the pictures"):
        window.see(SCANNED, 600)
    with watching("Scrolling, keys, select all"):
        window.scroll(window.see("a sunset over.*…"), 60)
        window.press("End", "Prior", "Prior", *["Left"] * 20, "ctrl+a")
    with watching("Searching and filtering"):
        window.click("Name or caption")
        window.type("number 29")
        window.click("No caption .*")
        window.click("All .*")
    with watching("Saving a caption"):
        window.click("sunset number.*…")
        window.press("Return", "x", "Return")
    with watching("Listing captions, and completing a tag"):
        window.choose("View", "List with captions")
        window.scroll(window.see(r"sunset-\d+.png"), 60)
        window.type(", sun")
        window.see(r"sunset number \d+")
        window.press("Tab", "Return", *["Down"] * 10)
    window.click("Next: Train")
    window.see(PAGES["Train"], 600)
    with watching("Opening and searching Advanced"):
        window.click("Advanced")
        time.sleep(3)
        window.click("Search every setting")
        window.type("rate")


def measure_work(window: Driver, scratch: Path) -> None:
    """Measure freezes while a real captioning job, and then a real engine, do their work."""
    for caption in (scratch / "pictures").glob("*[13579].txt"):
        caption.unlink()
    window.click("Data")
    window.choose("Captions", "Write captions automatically…")
    window.see("Automatic captions")
    window.click("Tags")
    window.choose("WD ViT v3", "From a folder…")
    window.give_path(save_tagger(scratch / "tagger"))
    with longest_freeze(window, "Captioning"):
        window.click("Write captions")
        window.see(r"Writing captions: \d{3} of .*", 600)
        window.click("Cancel")
        window.see("Stopped after .*", 600)
    window.click("Train")
    window.see(PAGES["Train"], 600)
    try:
        with longest_freeze(window, "Training"):
            window.click("Start training")
            window.see(r"step [2-9]\d of .*", 600)
    finally:
        for run in filter(RunFolder.is_alive, history.known_runs()):
            commands.send(run, "pause")
            commands.wait_until_ended(run)


def measure_video(window: Driver) -> None:
    watching = functools.partial(longest_freeze, window)
    window.click("Name or caption")
    window.type("raw.mp4")
    clip = window.see(r"\d+\.\d s")
    with watching("Opening and playing the video"):
        window.double_click_at(clip)
        window.click("Play")
        window.see(r"0:0[4-9].* of .*")
    ticks = [(each.x, each.y) for each in window.shown(r"\d+:\d\d")]
    with watching("Scrubbing it"):
        window.drag(ticks + ticks[::-1])
    began = time.monotonic()
    with watching("Splitting it by scene"):
        window.click("Split by scene")
        first = window.see(r"1\. 0:00.00 to .*", 3600)
    print(f"  That took {time.monotonic() - began:.0f} s")
    with watching("Scrolling its cuts, and zooming"):
        window.scroll(first, 60)
        window.scroll(window.see("0:00"), -8)
    began = time.monotonic()
    with watching("Saving and scanning the cuts"):
        window.click("Save")
        counts = window.see(r".* pictures and [\d,]+ clips in .*", 3600).text
    print(f"  That took {time.monotonic() - began:.0f} s: {counts}")
    with watching("Scrolling the cuts' thumbnails"):
        window.scroll(window.see("4.0 s"), 30)
        time.sleep(3)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--pictures", type=int, default=30_000, help="At least 2000.")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=300, help="At least 20.")
    parser.add_argument("--samples", type=int, default=500, help="Of the longest run.")
    parser.add_argument("--grid", type=int, default=500, help="The bench's pictures.")
    parser.add_argument("--minutes", type=int, default=60, help="Of video.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with scratch_folder() as scratch, virtual_screen() as display:
        os.environ["PYTHONPYCACHEPREFIX"] = str(scratch / "compiled")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        save_preferences(preferences := Preferences(welcomed=True, theme="dark"))
        print(f"{os.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
        if "start" in options.only:
            measure_start(display, "with nothing", "Choose a folder")
        large = paint_sunsets(scratch / "large", 6, ((1024, 1024),))
        fill_bench(preferences.bench, scratch / "bench", options.grid, large)
        for number in range(2, options.runs):
            write_run(RunFolder.at(scratch / f"variant-{number}"), 500, 4, large)
        write_run(RunFolder.at(scratch / "run"), options.steps, options.samples, large)
        if "start" in options.only:
            save_preferences(preferences)
            measure_start(display, f"with {options.runs} runs", "Choose a folder")
            with Driver(display) as window:
                window.click("Runs")
                window.close()
            measure_start(display, "on Runs, until they are listed", "History")
            with Driver(display) as window:
                window.click("Data")
                window.close()
        write_pictures(scratch / "pictures", options.pictures)
        model = write_random_model(family_spec("ddpm"), "tiny", scratch / "model")
        preferences.draft.add_folder(scratch / "pictures")
        preferences.draft.set("model.source", str(model.path))
        preferences.draft.values |= {"device.backend": "cpu", "sample.every": "0"}
        # The pictures come first, so that their scan finds nothing cached.
        freezes: dict[str, Callable[[Driver], None]] = {
            "pictures": measure_pictures,
            "pages": measure_pages,
            "runs": measure_runs,
            "bench": measure_bench,
            "idle": measure_idle,
            "work": functools.partial(measure_work, scratch=scratch),
            "video": measure_video,
        }
        for part in filter(options.only.__contains__, freezes):
            if part == "video":
                write_video(scratch / "pictures" / "raw.mp4", options.minutes)
                preferences.draft.set("model.source", "wan2.1-t2v-1.3b")
            save_preferences(preferences)
            with Driver(display) as window:
                if part != "pictures":
                    window.see(SCANNED, 600)
                freezes[part](window)
                has_torch = "torch" in window.ask("facts")["modules"]
                print(f"  Memory: {megabytes(window)}; torch was imported: {has_torch}")
        print(f"Load {psutil.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
