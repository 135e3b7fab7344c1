"""A classifier of format version 1 opens whole, and a damaged one is refused."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

import kvgrove
from kvgrove import Classifier, StateError
from kvgrove.labels.fit.file import is_classifier_file
from kvgrove.state_file.container import Spec, write_container
from tests.support.known import QUESTIONS, made_up_rows, share_right
from tests.support.stored import save_made_up

# Fitted on `made_up_rows(30)`, with the index labels "r0" to "r29".
STORED = Path(__file__).parent / "classifier1" / "kind.safetensors"


def rewritten(path, edit=lambda fields: None, version="1"):
    """The stored file with other content, and a checksum that matches."""
    with safe_open(STORED, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    edit(fields := json.loads(arrays.pop("description").tobytes()))
    text = json.dumps(fields).encode()
    tensors = {n: (Spec(f"F{8 * a.itemsize}", a.shape), a.data) for n, a in arrays.items()}
    tensors["description"] = Spec("U8", (len(text),)), memoryview(text)
    write_container(path, {"format": "kvgrove-classifier", "version": version}, tensors)
    return path


@pytest.mark.filterwarnings("ignore:The classifier comes from another model")
def test_it_opens_whole(tiny_folder, tmp_path):
    classifier = Classifier.load(STORED)
    known = classifier.report.least_sure(30).loc[[f"r{n}" for n in range(30)], ["text", "truth"]]
    with kvgrove.load(tiny_folder, threads=1) as engine:
        rows = list(engine.ask(made_up_rows(20, seed=1), classifier))

    assert known.to_dict("records") == made_up_rows(30)
    assert (classifier.questions, classifier.instructions) == (QUESTIONS, "Sort it.")
    assert classifier.report.accuracy == {"kind": 29 / 30}
    assert share_right(rows) >= 0.8
    assert str(Classifier.load(rewritten(tmp_path / "same")).report) == str(classifier.report)


def test_any_changed_byte_or_cut_is_refused(tmp_path):
    data, path = STORED.read_bytes(), tmp_path / "damaged"
    for place in [*range(0, 600, 3), *range(600, len(data), 97)]:
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(StateError, match="Fit it again"):
                Classifier.load(path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda fields: fields.pop("stamp"),
        lambda fields: fields["rows"].pop(),
        lambda fields: fields["rows"][0][2].update(kind=[3]),
        lambda fields: fields["questions"]["kind"].update(options=["a", "b"]),
        lambda fields: fields["lessons"][0].update(question="other"),
        lambda fields: fields.update(columns=["a", "b"]),
    ],
)
def test_content_that_does_not_fit_together_is_refused(tmp_path, edit):
    with pytest.raises(StateError, match="is damaged"):
        Classifier.load(rewritten(tmp_path / "edited", edit))


def test_other_files_are_named_for_what_they_are(tmp_path):
    save_made_up(state := tmp_path / "state")
    (questions := tmp_path / "questions.json").write_text('{"spam": "Is it spam?"}')

    assert (is_classifier_file(STORED), is_classifier_file(questions)) == (True, False)
    with pytest.raises(StateError, match="is not a classifier"):
        Classifier.load(state)
    with pytest.raises(StateError, match=r"version 2.*Upgrade kvgrove"):
        Classifier.load(rewritten(tmp_path / "later", version="2"))
    with pytest.raises(FileNotFoundError):
        Classifier.load(tmp_path / "missing")
