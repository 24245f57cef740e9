"""Large pinned shapes: their chunks, their budget of cases, and their memory."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from ulpcheck.oracles.contracts import LOOSE, STANDARD
from ulpcheck.props import operators
from ulpcheck.props.cases import case, plan, scanning
from ulpcheck.props.cases.case import Recipe, TensorRecipe, build
from ulpcheck.props.cases.dtypes import NUMPY
from ulpcheck.props.kernel.outcome import Conditions, Outcome
from ulpcheck.props.records import tokens
from ulpcheck.props.verdicts import judge, unseen
from ulpcheck.runs import audit

SOFTMAX = operators.find("softmax")
TOKEN = (
    "ulp2_ePnpCakMwxE4xflpJbmJFQTCyMRAx9QAKaCQohoRUkB2MdCEEpDvIUmpOCcxScnKGHsQ6ijlJhZnA51clF8Oivi8xDwlzGB"
    "FsonEcAV5GgBuKVLD"
)


def recipe(shape=(40, 50), along=(1,), dtype="bfloat16", **traits):
    return Recipe(
        "softmax", {"input": TensorRecipe(shape, dtype, along, **traits)}, dict(SOFTMAX.defaults), dtype
    )


def drawn(*arguments, **traits):
    return build(SOFTMAX, recipe(*arguments, **traits)).tensors["input"].astype(float)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stored_token_of_chunks_makes_the_same_bits(threads, monkeypatch):
    monkeypatch.setattr(case, "THREADS", threads)
    found = tokens.decode(TOKEN, operators.find)[0]
    assert found.recipe == recipe(chunk=3, family="assorted")
    assert scanning.checksum(found.tensors["input"]) == 2649063599


def test_chunks_differ_and_carry_on_each_others_patterns():
    assert len(np.unique(drawn(chunk=1), axis=0)) == 40
    for traits in ({"family": "needle", "level": 48}, {"family": "masked_block", "level": 1}):
        patterns = [np.isin(drawn(chunk=chunk, **traits), [0, -np.inf]) for chunk in (0, 3)]
        np.testing.assert_array_equal(*patterns)
    assert np.flatnonzero(~drawn(chunk=3, family="assorted").any(1)).tolist() == [4, 17, 30]


def test_a_special_value_lands_in_its_place_in_any_chunk():
    found = drawn((6, 5, 7), (1,), chunk=4, specials=((0, 89.0), (100, -20.0), (209, 104.0)))
    assert found.flat[[0, 100, 209]].tolist() == [89, -20, 104]


def test_a_token_too_large_for_this_machine_is_refused():
    token = tokens.encode(recipe((2**24, 2**16), chunk=2), Conditions())
    with pytest.raises(ValueError, match=r"needs about 8,192\.0 GiB"):
        tokens.decode(token, operators.find)


@pytest.mark.parametrize("size", [0, 5, 2**17 + 3])
def test_a_scan_sees_the_last_element(size):
    array = np.ones((2, size), NUMPY["bfloat16"]).T
    assert (scanning.is_finite(array), scanning.has_nan(array)) == (True, False)
    array[-1:] = [-3, np.nan]
    found = scanning.is_finite(array), scanning.has_nan(array), scanning.largest(array)
    assert found == ((False, True, 3) if size else (True, False, 0))


@pytest.fixture
def all_is_vast(monkeypatch):
    for module, name in [
        (case, "VAST"),
        (plan, "_AT_ONCE"),
        (plan, "_CHUNK"),
    ]:
        monkeypatch.setattr(module, name, 2**8)


def test_a_vast_case_is_still_probed_for_stray_reads(all_is_vast):
    def reads_past_the_end(x):
        beyond = x.as_strided((1,), (1,), x.storage_offset() + x.numel())
        return torch.fmax(x, beyond).softmax(-1)

    settings = {"shape": (20, 50), "layouts": ["contiguous"], "backward": False, "examples": 0}
    assert ulpcheck.verify("softmax", lambda x: x.softmax(-1), **settings).verdict == "pass"
    with pytest.raises(ulpcheck.Failure, match="read outside input"):
        ulpcheck.verify("softmax", reads_past_the_end, **settings)


def test_drawing_needs_little_more_than_the_tensor(monkeypatch):
    monkeypatch.setattr(case, "THREADS", 1)
    tracemalloc.start()
    tensor = build(SOFTMAX, recipe((512, 1024), chunk=4)).tensors["input"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * tensor.nbytes


def wrong_in_one_element():
    given = build(SOFTMAX, recipe())
    output = F.softmax(torch.tensor(given.tensors["input"].astype(float)), -1).numpy()
    output[33, 7] *= 1.1
    return judge.judge(given, Outcome({"output": output.astype(NUMPY["bfloat16"])}), STANDARD)


def test_a_sample_of_a_large_output_holds_its_worst_element(monkeypatch):
    monkeypatch.setattr(unseen, "_MOST_MEASURED", 200)
    judgement = wrong_in_one_element()
    (got, exact, _, _, ratio), looser = (unseen._measured(judgement, x)["output"] for x in (STANDARD, LOOSE))
    assert len(got) <= 200
    assert got[ratio > 1].tolist() == [judgement.outcome.outputs["output"][33, 7]]
    np.testing.assert_array_equal([got, exact], looser[:2])


def test_a_shape_that_cannot_fit_is_refused_by_whatever_would_search_it():
    shape, example = (10**6, 10**6), torch.randn(3, 4)
    for search in [
        lambda: ulpcheck.verify(lambda x: x.tanh(), torch.tanh, example=example, shape=shape),
        lambda: ulpcheck.compare("tanh", torch.tanh, None, shape=shape),
        lambda: ulpcheck.cases("tanh", shape=shape).validate(),
        lambda: audit.plan(["tanh"], None, [], shape=shape),
    ]:
        with pytest.raises(ValueError, match="pin fewer rows"):
            search()
