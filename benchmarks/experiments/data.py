"""The experiments' texts, from a data folder or from the public sets by name.

The folder holds goemotions/{train.tsv,dev.tsv,emotions.txt} and dolly/dolly.jsonl.
"""

import json
import random

# GoEmotions' own grouping of its labels.
EKMAN = {
    "anger": {"anger", "annoyance", "disapproval"},
    "disgust": {"disgust"},
    "fear": {"fear", "nervousness"},
    "joy": {"joy", "amusement", "approval", "excitement", "gratitude", "love", "optimism", "relief", "pride"}
    | {"admiration", "desire", "caring"},
    "sadness": {"sadness", "disappointment", "embarrassment", "grief", "remorse"},
    "surprise": {"surprise", "realization", "confusion", "curiosity"},
}

# Model-written. Each split has its own subjects.
_SUBJECTS = (
    "movie, hotel, trip, meeting, concert, book, game, interview, class, party, flight, album, weekend, "
    "lecture, museum, wedding, apartment, phone, show, project, neighbourhood, festival, exam, "
    "conversation, tour, match, job, letter, journey, play, course, visit, car, speech, holiday, service, "
    "garden, season, town, story, plan, evening, office, race, song, house, lesson, morning, team, "
    "website, park, report, train ride, ceremony, school, beach, painting, workshop, camp, library, "
    "series, shop, bridge, camera"
)
_FRAMES = ("The {} was", "I thought the {}", "After the {}, I", "My friend said the {}", "About the {}: it")


def openings(split, count):
    """Up to 160 neutral starts of sentences. ``split`` is "tune" or "report"."""
    subjects = _SUBJECTS.split(", ")[("tune", "report").index(split) :: 2]
    found = [frame.format(subject) for subject in subjects for frame in _FRAMES]
    random.Random(0).shuffle(found)
    return [found[at % len(found)] for at in range(count)]


def goemotions(folder, split):
    """``(text, set of labels)`` of "train" or "dev" (Demszky et al. 2020, labelled by their raters)."""
    if folder is None:
        rows = _public("google-research-datasets/go_emotions", "validation" if split == "dev" else split)
        names = rows.features["labels"].feature.names
        return [(row["text"], {names[label] for label in row["labels"]}) for row in rows]
    names = (folder / "goemotions/emotions.txt").read_text("utf-8").split()
    with open(folder / f"goemotions/{split}.tsv", encoding="utf-8") as lines:
        rows = [line.split("\t") for line in lines]
    return [(text, {names[int(label)] for label in labels.split(",")}) for text, labels, _ in rows]


def only(comments, emotions):
    """The texts whose labels are all among ``emotions``."""
    return [text for text, labels in comments if labels <= set(emotions)]


def sentiment_classes(comments):
    """Joyful texts, and angry, disgusted, fearful or sad ones."""
    unhappy = set().union(*(EKMAN[name] for name in ("anger", "disgust", "fear", "sadness")))
    return only(comments, EKMAN["joy"]), only(comments, unhappy)


def dolly(folder):
    """Rows with an "instruction" and a "response", from databricks-dolly-15k."""
    if folder is None:
        return [row for row in _public("databricks/databricks-dolly-15k", "train") if not row["context"]]
    with open(folder / "dolly/dolly.jsonl", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _public(name, split):
    from datasets import load_dataset

    return load_dataset(name, split=split)
