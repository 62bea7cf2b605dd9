"""Lists the backend and GPU choices on this machine, given an optional backend and GPU."""

from dataclasses import dataclass
from typing import Self

from impasto_backends import registry, visibility
from impasto_backends.base import InstallPlan
from impasto_backends.detection import find_gpus
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.prerequisites import app_control_warnings, runtime_problems
from impasto_backends.registry import Choice, backends_for, recommend
from impasto_installers.environments import Default, current_environment, read_default
from impasto_system.actions import Action, action
from impasto_system.errors import ImpastoError, Refused


@dataclass(frozen=True)
class Machine:
    """The host with its GPUs, detected once."""

    host: Host
    gpus: tuple[Gpu, ...]

    @classmethod
    def detect(cls, host: Host | None = None) -> Self:
        host = host or Host()
        return cls(host, tuple(find_gpus(host)))

    def choices(self, backend: str | None, gpu: int | None) -> list[Choice]:
        """List the ways to train: the user's default first, then the best GPUs, then the CPU."""
        registry.require_gpu_number(gpu, self.gpus)
        recommended = recommend(self.host, self.gpus)
        if backend is not None:
            card = registry.choose_gpu(self.host, backend, gpu, self.gpus)
            index = next((n for n, each in enumerate(self.gpus) if each is card), None)
            asked = Choice(backend=backend, gpu=index, card=card, reason="It was asked for.")
            same = (c for c in recommended if (c.backend, c.gpu) == (backend, index))
            return [next(same, asked)]
        choices = [choice for choice in recommended if gpu in (None, choice.gpu)]
        if not choices:
            raise self._cannot_train(self.gpus[gpu or 0])
        default = self._default_backend()
        if gpu is None and default in registry.all_backends() and default != "cpu":
            [named] = self.choices(default, None)
            if named not in choices and self._works_though_not_offered(named):
                choices.append(named)
        return sorted(choices, key=lambda choice: choice.backend != default)

    def plans(self, choice: Choice) -> list[InstallPlan]:
        """List the builds of torch that suit a choice, best first."""
        backend = registry.get_backend(choice.backend)
        return backend.install_plan(self.host, choice.card).with_fallbacks()

    def advice(self) -> list[ImpastoError]:
        """List what is amiss with the system, and with each GPU that no backend offers to drive."""
        unused = self._unused_cards().values()
        return [*self.system_advice(), *(each for card in unused for each in self._advice_on(card))]

    def system_advice(self) -> list[ImpastoError]:
        """List what keeps, or may keep, any build of PyTorch from loading."""
        return [*runtime_problems(self.host), *app_control_warnings(self.host)]

    def stuck_tools(self) -> list[ImpastoError]:
        advice = "The driver may be stuck: restart the computer, or install the driver again."
        tools = sorted(self.host.unresponsive)
        return [ImpastoError(f"{tool} did not answer, and was stopped.", advice) for tool in tools]

    def obstacle(self) -> ImpastoError | None:
        """Say why a card would sit idle while the CPU or integrated graphics train.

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

    def hiding_variable(self, card: Gpu) -> str | None:
        """Name the user's variable that hides a card, if one does."""
        return visibility.hiding_variable(self.host, backends_for(card)[0], card, self.gpus)

    def _unused_cards(self) -> dict[int, Gpu]:
        """Return, by number, the GPUs that no backend offers to drive."""
        offered = {choice.gpu for choice in recommend(self.host, self.gpus)}
        return {index: card for index, card in enumerate(self.gpus) if index not in offered}

    def _usable_devices(self) -> list[str]:
        unused = self._unused_cards()
        return [self.device_key(gpu) for gpu in range(len(self.gpus)) if gpu not in unused]

    def _idle_cards(self) -> dict[str, ImpastoError]:
        """Map each unusable card to its problem. Its key differs from the one it has once fixed."""
        idle = {}
        for index, card in self._unused_cards().items():
            if card.integrated or self.hiding_variable(card):
                continue
            problems = self._advice_on(card)
            if card.integrated is False:
                cause = f"The {card.label} cannot train on this system."
                problems.append(ImpastoError(cause, "That takes a newer card."))
            if problems:
                idle[f"idle-{self.device_key(index)}"] = problems[0]
        if not self._usable_devices() and (stuck := self.stuck_tools()):
            idle["idle-unseen"] = stuck[0]
        return idle

    def _works_though_not_offered(self, choice: Choice) -> bool:
        if self.plans(choice)[0].problems:
            return False
        # The user can name the architecture of a card that detection does not see.
        if choice.card is None:
            return True
        # A backend that the user forced with --backend may have passed its test on this card.
        environment = current_environment(choice.backend)
        passed = environment is not None and choice.card.arch in environment.architectures
        return passed and not self.hiding_variable(choice.card)

    def _default_backend(self) -> str | None:
        default = read_default()
        if default is None:
            return None
        # A card that was recorded before its UUID or PCI address was known is keyed by its index.
        keys = {f"{card.vendor}-{gpu}": self.device_key(gpu) for gpu, card in enumerate(self.gpus)}
        seen = {keys.get(key, key) for key in default.gpus_seen}
        return default.backend if set(self._usable_devices()) <= seen else None

    def _advice_on(self, card: Gpu) -> list[ImpastoError]:
        return backends_for(card)[0].advice(self.host, card)

    def _cannot_train(self, card: Gpu) -> Refused:
        if problems := self._advice_on(card):
            return refusal(problems[0])
        return Refused(f"No backend can drive the {card.label}.", "", action("see why", "doctor"))


def refusal(problem: ImpastoError, *more: Action) -> Refused:
    """Convert a problem to a `Refused` error, with any further actions."""
    return Refused(problem.cause, problem.advice, *problem.actions, *more)
