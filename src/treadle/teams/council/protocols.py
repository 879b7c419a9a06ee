"""How each round of a council is held. Packages add protocols, so this file imports little."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RoundPlan:
    """What a protocol returns for one round."""

    instructions: str  # what each speaker is asked to do
    at_once: bool = False  # nobody sees what the others say in this round until it is over
    anonymous: bool = False  # what is said in it is shown without names, ever after
    speakers: tuple[str, ...] = ()  # their names, in order. Default: every member


# Takes the round's number from 1, the most rounds that there will be, and the members' names.
Protocol = Callable[[int, int, tuple[str, ...]], RoundPlan]


def round_robin(number: int, rounds: int, members: tuple[str, ...]) -> RoundPlan:
    return RoundPlan("Give your view. Answer what has been said, and add what is missing.")


def structured_debate(number: int, rounds: int, members: tuple[str, ...]) -> RoundPlan:
    if number == 1:
        return RoundPlan("Make your opening statement: your case and its evidence.", at_once=True)
    if number < rounds:
        return RoundPlan("Make your rebuttal: answer the strongest points against your case.")
    return RoundPlan("Make your closing statement: what stands, and what you yield.", at_once=True)


def delphi(number: int, rounds: int, members: tuple[str, ...]) -> RoundPlan:
    task = (
        "Weigh the panel's answers, then keep or revise yours, and say why."
        if number > 1
        else "Give your own answer, with your reasons."
    )
    return RoundPlan(f"{task} Do not say who you are.", at_once=True, anonymous=True)


BUILT_IN: dict[str, Protocol] = {
    protocol.__name__: protocol for protocol in (round_robin, structured_debate, delphi)
}
