"""Is-a chains from WordNet's noun database files."""

from dataclasses import dataclass
from pathlib import Path

# Lexicographer files: animals, artifacts, locations, natural objects and plants.
_CONCRETE_FILES = {5, 6, 15, 17, 20}


@dataclass(frozen=True)
class Synset:
    lemma: str
    file: int
    hypernyms: list[str]


class WordNet:
    def __init__(self, directory: Path) -> None:
        self.synsets: dict[str, Synset] = {}
        for fields in _read_records(directory / "data.noun"):
            hypernym_offsets = [
                fields[i + 1] for i, field in enumerate(fields) if field in ("@", "@i")
            ]
            self.synsets[fields[0]] = Synset(
                fields[4].replace("_", " "), int(fields[1]), hypernym_offsets
            )
        self._senses = {
            row[0]: row[-int(row[2]) :] for row in _read_records(directory / "index.noun")
        }

    def find_offset(self, noun: str) -> str:
        """The offset of `lemma.sense`, or of a bare lemma's first concrete sense."""
        lemma, _, sense = noun.replace(" ", "_").partition(".")
        offsets = self._senses.get(lemma, [])
        if sense:
            offsets = offsets[int(sense) - 1 :][:1]
        else:
            offsets = sorted(offsets, key=lambda o: self.synsets[o].file not in _CONCRETE_FILES)
        if not offsets:
            raise LookupError(f"WordNet has no noun {noun!r}")
        return offsets[0]

    def get_hypernym_chain(self, offset: str) -> list[str]:
        """Offsets from the root down to this one."""
        # Prefer "building" among several hypernyms, since it describes overhead appearance.
        hypernym_offsets = sorted(
            self.synsets[offset].hypernyms, key=lambda o: self.synsets[o].lemma != "building"
        )
        return [*(self.get_hypernym_chain(hypernym_offsets[0]) if hypernym_offsets else []), offset]


def _read_records(path: Path) -> list[list[str]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [line.partition("|")[0].split() for line in lines if not line.startswith(" ")]
