"""Prints what `impasto scan` found, for people or as JSON."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from impasto.cli.terminal import out, print_json
from impasto.dataset.examples.split import choose_split, ranked_groups
from impasto.dataset.folders.health import Finding
from impasto.dataset.folders.notices import file_notices, folder_notices
from impasto.dataset.folders.reading import DatasetPreview
from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.media.formats import counted_media, is_clip
from impasto.dataset.media.parts import Crop, Cut
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.text import listed

_STYLES = {"problem": "red", "warning": "yellow"}
_SHOWN_OF_A_KIND = 10


class ScanReport:
    def __init__(
        self, survey: DatasetPreview, scan: Scan, previews: dict[str, Path], more: list[Finding]
    ) -> None:
        self._survey, self._scan, self._previews = survey, scan, previews
        framings, self._findings = survey.assess([scan])
        self._findings += more
        self._clips = survey.clip_uses(scan.usable)
        self._buckets = {
            item.name: cut.bucket for item in scan.usable if (cut := framings.of(item))
        }

    def print_json(self) -> None:
        scan = self._scan
        health = [
            {
                "kind": finding.kind,
                "severity": finding.severity,
                "paths": finding.paths_below(scan.root),
                "problem": finding.problem,
                "remedy": finding.remedy,
            }
            for finding in self._findings
        ]
        print_json(
            {
                "folder": scan.root,
                "items": [self._as_json(item) for item in scan.items],
                "notices": [*file_notices(scan), *self._notices()],
                "health": health,
                "unmatched_before": scan.unmatched_befores,
            }
        )

    def print(self) -> None:
        self._print_items()
        for notice in self._notices():
            out.print(f"\n{notice}")
        self._print_health()
        if preview := next(iter(self._previews.values()), None):
            out.print(f"\nThe previews are in {preview.parent}.")

    def _notices(self) -> Iterator[str]:
        data, usable = self._survey.data, self._scan.usable
        yield from folder_notices(self._scan, data)
        if animations := [item.path for item in usable if item.timing and not is_clip(item.path)]:
            yield (
                f"Animations are clips for a video model, and other models take only their first "
                f"frame: {listed(animations)}."
            )
        if any(item.split_choice for item in usable):
            try:
                choose_split(ranked_groups(usable, data, Settings().train.revision), usable, None)
            except Refused as error:  # A run may train on other folders beside this one.
                yield f"A run on this folder alone is refused. {error}"

    def _as_json(self, item: Item) -> dict[str, Any]:
        width, height = item.size or (None, None)
        use = self._clips.get(item.location)
        crop = item.part if isinstance(item.part, Crop) else None
        start, end = (0.0, item.timing.seconds) if item.timing else (None, None)
        if isinstance(item.part, Cut):
            start, end = item.part.start, item.part.end
        return {
            "path": item.path,
            "name": item.name,
            "box": crop and crop.box,
            "rotate": crop and crop.rotate,
            "start": start,
            "end": end,
            "usable": item.usable,
            "problem": item.problem_and_actions,
            "width": width,
            "height": height,
            "frames": item.timing and item.timing.frames,
            "fps": item.timing and item.timing.fps,
            "duration": item.timing and item.timing.seconds,
            "windows": use and len(use.windows),
            "share_used": use and round(use.frames_used / use.frames, 3),
            "before": item.before and item.before.file,
            "references": [each.file for each in item.references],
            "caption": item.caption.text,
            "caption_lines": len(item.caption.lines),
            "guessed_encoding": item.caption.guessed_encoding,
            "caption_source": item.caption_source,
            "mask": item.mask_name,
            "left_out": item.left_out,
            "split_choice": item.split_choice,
            "repeats": item.repeats,
            "bucket": self._buckets.get(item.name),
            "preview": self._previews.get(item.name),
        }

    def _print_items(self) -> None:
        scan, usable = self._scan, self._scan.usable
        left_out = [item.name for item in scan.items if item.left_out]
        counts = f"{counted_media([i.timing for i in usable])} to train on"
        counts += f", {len(scan.skipped):,} skipped"
        if left_out:
            counts += f", {len(left_out):,} left out"
        out.print(f"{scan.root}: {counts}.", style="bold")
        if not scan.items:
            out.print("Choose a folder of JPEG, PNG, WebP, HEIC or AVIF files.")
        buckets = Counter(self._buckets.values())
        bars = [
            f"{w:>5} x {h:<5}{count:>7,}  {'#' * max(1, round(30 * count / max(buckets.values())))}"
            for (w, h), count in buckets.most_common()
        ]
        _print_list(f"Buckets at a resolution of {self._survey.data.resolution}", bars)
        _print_list("Skipped", [f"{i.name}: {i.problem_and_actions}" for i in scan.skipped])
        _print_list("Left out, until --bring-back", left_out)
        for choice, title in (("hold_out", "Held out"), ("always_train", "Always trained on")):
            chosen = [item.name for item in usable if item.split_choice == choice]
            _print_list(f"{title}, until --automatic", chosen)

    def _print_health(self) -> None:
        for kind in dict.fromkeys(finding.kind for finding in self._findings):
            alike = [finding for finding in self._findings if finding.kind == kind]
            out.print()
            for finding in alike[:_SHOWN_OF_A_KIND]:
                problem = finding.problem_with_names(finding.paths_below(self._scan.root))
                out.print(problem, style=_STYLES.get(finding.severity))
            if len(alike) > _SHOWN_OF_A_KIND:
                out.print(f"And {len(alike) - _SHOWN_OF_A_KIND:,} more such groups.")
            out.print(f"  {alike[0].remedy}", style="cyan")
        if self._findings:
            out.print(
                "\n--leave-out PATH keeps a picture out of training. --json lists every path."
            )
        elif self._scan.usable:
            out.print("\nThe health check found nothing.")


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        out.print("\n  ".join([f"\n{title}:", *lines]))
