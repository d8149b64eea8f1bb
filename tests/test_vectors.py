"""The references against results recorded from vLLM, SGLang, TGI, JAX and OpenVINO.

ORACLE_VECTORS names another folder of the same files. Its quirks are left out.
"""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.reference.quirks import REFUSED, RIGHT_ANSWERS
from tests.reference.upstream import UPSTREAM

OWN = Path(__file__).with_name("vectors")
FOLDER = Path(os.environ.get("ORACLE_VECTORS") or OWN)
FILES = sorted(FOLDER.glob("*.json"))


def decode(node):
    if node.keys() != {"dtype", "shape", "data"}:
        return node
    dtype = getattr(torch, node["dtype"])
    data = np.array(node["data"], dtype=np.float32 if dtype.is_floating_point else np.int64)
    return torch.from_numpy(data).to(dtype).reshape(node["shape"])


def load(path):
    return json.loads(path.read_text(encoding="utf-8"), object_hook=decode)


def assert_tensor_matches(ours, expected, atol):
    """Exactly, or within the file's `atol`: that of float32 results, where 16 bits get one ulp."""
    assert ours.shape == expected.shape
    if atol is None or ours.dtype != torch.float64:
        assert ours.dtype == expected.dtype
    allowed = torch.zeros(expected.shape, dtype=torch.float64)
    if atol is not None and expected.itemsize >= 4:
        allowed += atol
    elif atol is not None and expected.itemsize == 2:
        size = expected.abs()
        allowed += size.nextafter(torch.full_like(size, torch.inf)) - size
    ours, expected = ours.double(), expected.double()
    same = (ours == expected) | (ours.isnan() & expected.isnan())
    assert (same | ((ours - expected).abs() <= allowed)).all(), f"{ours} is not {expected}"


def assert_matches(ours, expected, atol=None):
    if isinstance(expected, torch.Tensor):
        assert_tensor_matches(ours, expected, atol)
    elif isinstance(ours, torch.Tensor):
        assert ours.tolist() == expected
    elif isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        for name in expected:
            assert_matches(ours[name], expected[name], atol)
    elif isinstance(expected, list):
        assert len(ours) == len(expected)
        for our_item, item in zip(ours, expected, strict=True):
            assert_matches(our_item, item, atol)
    else:
        assert (type(ours), ours) == (type(expected), expected)


def assert_gives(path, index, args, expected, atol):
    before = copy.deepcopy(args)
    try:
        if expected is REFUSED:
            with pytest.raises(ValueError, match=r"^\w+ must "):
                UPSTREAM[path.stem](**args)
        else:
            assert_matches(UPSTREAM[path.stem](**args), expected, atol)
        assert_matches(args, before)
    except BaseException as error:
        error.add_note(f"{path.name}, case {index}: {before}")
        raise


def test_there_are_vectors():
    assert FILES, f"{FOLDER} holds no .json file"


def test_every_reference_of_an_upstream_function_has_vectors():
    assert {path.stem for path in OWN.glob("*.json")} == UPSTREAM.keys()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_we_give_what_upstream_gave(path):
    assert path.stem in UPSTREAM, f"there is no reference for {path.name}"
    vectors = load(path)
    assert vectors["cases"]
    for index, case in enumerate(vectors["cases"]):
        if "quirk" not in case:
            expected = REFUSED if "raises" in case else case["result"]
            assert_gives(path, index, case["args"], expected, vectors.get("atol"))


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(OWN.glob("*.json")) if b'"quirk"' in path.read_bytes()],
    ids=lambda path: path.stem,
)
def test_we_are_right_where_upstream_is_not(path):
    vectors = load(path)
    for index, case in enumerate(vectors["cases"]):
        if "quirk" in case:
            right = RIGHT_ANSWERS[path.stem](case.get("result"), **case["args"])
            assert_gives(path, index, case["args"], right, vectors.get("atol"))
