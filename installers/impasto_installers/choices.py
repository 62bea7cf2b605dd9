"""Turns what the user asked for, which may be nothing, into ways to train on this machine."""

from dataclasses import dataclass
from typing import Self

from impasto_backends import prerequisites, visibility
from impasto_backends.base import Backend, InstallPlan
from impasto_backends.detection import find_gpus
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.registry import (
    Choice,
    all_backends,
    choose_gpu,
    get_backend,
    recommend,
    require_gpu_number,
)
from impasto_installers.environments import Default, current_environment, read_default
from impasto_system.errors import ImpastoError, Refused


@dataclass(frozen=True)
class Machine:
    host: Host
    gpus: tuple[Gpu, ...]

    @classmethod
    def detect(cls, host: Host | None = None) -> Self:
        host = host or Host()
        return cls(host, tuple(find_gpus(host)))

    def choices(self, backend: str | None, gpu: int | None) -> list[Choice]:
        """Best first, or the user's default first. The CPU follows GPUs as a last resort."""
        require_gpu_number(gpu, self.gpus)
        recommended = recommend(self.host, self.gpus)
        if backend is not None:
            card = choose_gpu(self.host, backend, gpu, self.gpus)
            index = next((n for n, each in enumerate(self.gpus) if each is card), None)
            asked = Choice(backend=backend, gpu=index, card=card, reason="It was asked for.")
            same = (c for c in recommended if (c.backend, c.gpu) == (backend, index))
            return [next(same, asked)]
        choices = [choice for choice in recommended if gpu in (None, choice.gpu)]
        if not choices:
            raise self._cannot_train(self.gpus[gpu or 0])
        default = self._default_backend()
        if gpu is None and default in all_backends() and default != "cpu":
            [named] = self.choices(default, None)
            if named not in choices and self._works_though_not_offered(named):
                choices.append(named)
        return sorted(choices, key=lambda choice: choice.backend != default)

    def plans(self, choice: Choice) -> list[InstallPlan]:
        """The builds of torch that suit a choice, best first."""
        plans = [get_backend(choice.backend).install_plan(self.host, choice.card)]
        while fallback := plans[-1].fallback:
            plans.append(fallback)
        return plans

    def advice(self) -> list[ImpastoError]:
        """What is amiss with the system, and with each GPU that no backend offers to drive."""
        offered = {choice.gpu for choice in recommend(self.host, self.gpus)}
        unused = [card for index, card in enumerate(self.gpus) if index not in offered]
        of_cards = [problem for card in unused for problem in self._advice_on(card)]
        return [*self.system_advice(), *of_cards]

    def system_advice(self) -> list[ImpastoError]:
        """What keeps, or may keep, any build of PyTorch from loading."""
        return [
            *prerequisites.runtime_problems(self.host),
            *prerequisites.app_control_warnings(self.host),
        ]

    def stuck_tools(self) -> list[ImpastoError]:
        remedy = "The driver may be stuck: restart the computer, or install the driver again."
        return [
            ImpastoError(f"{tool} did not answer, and was stopped.", remedy)
            for tool in sorted(self.host.unresponsive)
        ]

    def obstacle(self) -> ImpastoError | None:
        """Why a card would sit idle while the CPU or integrated graphics train.

        None if there is no such card, or if the user has set a backend up in spite of it.
        """
        choices = self.choices(None, None)
        if any(c.backend != "cpu" and not (c.card and c.card.integrated) for c in choices):
            return None
        default = read_default()
        accepted = default.gpus_seen if default and default.backend == choices[0].backend else ()
        return next((why for key, why in self._idle_cards().items() if key not in accepted), None)

    def device_key(self, gpu: int) -> str:
        card = self.gpus[gpu]
        name = f"{card.vendor}-{card.uuid or card.pci_address or gpu}".lower()
        return "".join(letter if letter.isalnum() else "-" for letter in name)

    def make_default(self, backend: str) -> None:
        Default(backend, (*self._usable_devices(), *self._idle_cards())).save()

    def _usable_devices(self) -> list[str]:
        usable = {choice.gpu for choice in recommend(self.host, self.gpus)}
        return [self.device_key(gpu) for gpu in range(len(self.gpus)) if gpu in usable]

    def _idle_cards(self) -> dict[str, ImpastoError]:
        """Under keys of their own, so that a card counts as new once it is mended."""
        usable = {choice.gpu for choice in recommend(self.host, self.gpus)}
        idle = {}
        for index, card in enumerate(self.gpus):
            if index in usable or card.integrated or self._is_hidden(card):
                continue
            problems = self._advice_on(card)
            if card.integrated is False:
                cause = f"The {card.label} cannot train on this system."
                problems.append(ImpastoError(cause, "That takes a newer card."))
            if problems:
                idle[f"idle-{self.device_key(index)}"] = problems[0]
        if usable == {None} and (stuck := self.stuck_tools()):
            idle["idle-unseen"] = stuck[0]
        return idle

    def _works_though_not_offered(self, choice: Choice) -> bool:
        if self.plans(choice)[0].problems:
            return False
        # `setup --arch` can describe a card that detection does not see.
        if choice.card is None:
            return True
        # A backend that was asked for by name may have passed its test on this card.
        environment = current_environment(choice.backend)
        passed = environment is not None and choice.card.arch in environment.architectures
        return passed and not self._is_hidden(choice.card)

    def _is_hidden(self, card: Gpu) -> bool:
        backend = _backend_of(card)
        return bool(backend and visibility.hiding_variable(self.host, backend, card, self.gpus))

    def _default_backend(self) -> str | None:
        default = read_default()
        if default is None:
            return None
        # A card that was seen before any tool told its address is known by its number.
        keys = {f"{card.vendor}-{gpu}": self.device_key(gpu) for gpu, card in enumerate(self.gpus)}
        seen = {keys.get(key, key) for key in default.gpus_seen}
        return default.backend if set(self._usable_devices()) <= seen else None

    def _advice_on(self, card: Gpu) -> list[ImpastoError]:
        backend = _backend_of(card)
        return backend.advice(self.host, card) if backend else []

    def _cannot_train(self, card: Gpu) -> Refused:
        for problem in self._advice_on(card):
            return Refused(problem.cause, problem.remedy)
        return Refused(f"No backend can drive the {card.label}.", "`impasto doctor` says why.")


def _backend_of(card: Gpu) -> Backend | None:
    return next((each for each in all_backends().values() if each.vendor == card.vendor), None)
