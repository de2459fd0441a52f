from seqbench.leaderboard import board
from seqbench.records.entry import Entry


def boards(_: object, entries: list[Entry]) -> list[board.Board]:
    return board.boards(entries)
