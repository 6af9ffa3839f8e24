"""Build a lexicon from a word list, WordNet and CLIP's text encoder."""

import re
from pathlib import Path

from hsgdet.model.arrays import FloatArray
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.data.images import DataError
from hsgdet.model.data.parsing import read_text
from hsgdet.model.embeddings import centre_embeddings, l2_normalize
from hsgdet.model.lexicon.lexicon import Lexicon, Word
from hsgdet.model.lexicon.prompts import PROMPT_TEMPLATES, embed_names
from hsgdet.model.lexicon.wordnet import WordNet
from hsgdet.model.taxonomy import ROOT, NamePath, collapse_chains

DEFAULT_WORD_LIST = Path(__file__).with_name("words.txt")
DEFAULT_ATTRIBUTE_LIST = Path(__file__).with_name("attributes.txt")
_PRIORS = {"+": 3, "-": 0.2}
# Hypernyms that are too general to be useful categories.
_TOO_ABSTRACT = frozenset(
    {"entity", "physical entity", "object", "whole", "artifact", "instrumentality", "thing"}
    | {"abstraction", "living thing", "organism", "region", "geographical area", "point"}
    | {"geographic point", "matter", "group", "relation", "part", "tract"}
)


def build_lexicon(
    wordnet_directory: Path, word_list: Path, attribute_list: Path, *, uses_large_clip: bool
) -> Lexicon:
    """Embed both lists with CLIP. Raises DataError if either is invalid."""
    words = read_words(WordNet(wordnet_directory), word_list)
    attributes = read_attributes(attribute_list)
    clip = ClipModel()
    attribute_embeddings = embed_names(clip, attributes, PROMPT_TEMPLATES[:2])
    return Lexicon(
        words,
        embed_words(clip, words, word_list),
        attributes,
        centre_embeddings(attribute_embeddings, attribute_embeddings.mean(axis=0)),
        embed_words(ClipModel(size="large"), words, word_list) if uses_large_clip else None,
    )


def embed_words(clip: ClipModel, words: list[Word], word_list: Path) -> FloatArray:
    """Average each word's embedding with that of its description in `word_list`."""
    descriptions = [line.partition(": ")[2] for line in _read_lines(word_list) if line[0] != "["]
    described_names = [
        f"{word.name}, {description}" for word, description in zip(words, descriptions, strict=True)
    ]
    name_embeddings = embed_names(clip, [word.name for word in words])
    return l2_normalize(name_embeddings + embed_names(clip, described_names, PROMPT_TEMPLATES[:2]))


def read_attributes(attribute_list: Path) -> list[str]:
    """Expand each `template: value, value` line into one attribute per value."""
    attributes = []
    for line in _read_lines(attribute_list):
        template, _, values = line.partition(": ")
        if "{}" not in template or not values:
            raise DataError(f"{attribute_list}: expected 'phrase {{}}: value, value', not {line!r}")
        attributes += [template.replace("{}", value) for value in values.split(", ")]
    if len(attributes) < 2:
        raise DataError(f"{attribute_list} must list at least 2 attributes")
    return attributes


def _read_lines(path: Path) -> list[str]:
    lines = map(str.strip, read_text(path).splitlines())
    return [line for line in lines if line and line[0] != "#"]


def read_words(wordnet: WordNet, word_list: Path) -> list[Word]:
    """Parse `word_list`, and give each object word its hypernym path from `wordnet`."""
    lines = [line.partition(":")[0] for line in _read_lines(word_list)]
    headers = [line for line in lines if line.startswith("[")]
    if headers != ["[things]", "[ground]"] or lines[0] != "[things]" or not all(lines):
        raise DataError(f"{word_list} must have a [things] and then a [ground] section of words")
    background_start = lines.index("[ground]")
    offset_by_name: dict[str, str] = {}
    word_by_offset: dict[str, str] = {}
    line_by_name: dict[str, str] = {}
    for line in lines[1:background_start]:
        name, *anchor = re.split(" [=<] ", line.rstrip("+-* "))
        if name in offset_by_name or name in lines[background_start + 1 :]:
            raise DataError(f"{word_list} lists {name!r} twice")
        line_by_name[name] = line
        try:
            offset_by_name[name] = wordnet.find_offset(anchor[0] if anchor else name)
        except (LookupError, ValueError) as error:
            raise DataError(f"{word_list}: cannot resolve {line!r}: {error}") from error
        if " < " not in line:
            word_by_offset.setdefault(offset_by_name[name], name)

    # Node names are unique, so paths omit a synset whose lemma is already a word or a node.
    used_names = {*offset_by_name, *lines[background_start + 1 :]} | _TOO_ABSTRACT
    name_by_offset = dict(word_by_offset)
    for offset in dict.fromkeys(
        o for end in offset_by_name.values() for o in wordnet.get_hypernym_chain(end)
    ):
        lemma = wordnet.synsets[offset].lemma
        if offset not in name_by_offset and lemma not in used_names:
            name_by_offset[offset] = lemma
            used_names.add(lemma)

    paths = [
        tuple(
            dict.fromkeys(
                [
                    ROOT,
                    *(
                        name_by_offset[o]
                        for o in wordnet.get_hypernym_chain(end)
                        if o in name_by_offset
                    ),
                    name,
                ]
            )
        )
        for name, end in offset_by_name.items()
    ]
    object_words = [_build_word(path, line_by_name[path[-1]]) for path in collapse_chains(paths)]
    return object_words + [
        Word(name, (ROOT, name), is_ground=True) for name in lines[background_start + 1 :]
    ]


def _build_word(path: NamePath, line: str) -> Word:
    return Word(path[-1], path, prior=_PRIORS.get(line[-1], 1), is_site="*" in line)
