"""Shares a bill among friends. It has a bug: cents go missing."""


def split(cents: int, people: int) -> list[int]:
    return [share(cents // people, cents % people, seat, people) for seat in range(people)]


def share(even: int, rest: int, seat: int, people: int) -> int:
    return even
