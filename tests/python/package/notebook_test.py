import dataclasses
from xml.etree import ElementTree

from samples import programs

import blockmap

MARKUP = "<img src=x onerror='alert(1)'>&amp;"


def shown(plan):
    return ElementTree.fromstring(f"<div>{plan._repr_html_()}</div>")


def rows(page):
    return [[cell.text for cell in row] for row in page.iter("tr")]


def test_the_table_has_a_row_for_each_block():
    plan = blockmap.transpile(*programs("line"), pservers="a:1", trainers=1)
    header, *blocks = rows(shown(plan))
    assert header == ["variable", "type", "shape", "offset", "size", "pserver", "endpoint"]
    assert sorted(blocks) == [
        ["out_b", "float32", "[1]", "0", "1", "0", "a:1"],
        ["out_w", "float32", "[13, 1]", "0", "13", "0", "a:1"],
    ]
    summary = f"Block map {plan.block_map.fingerprint}: 2 variables in 2 blocks on 1 pserver"
    assert shown(plan).findtext("table/caption") == summary
    assert repr(plan) == f"<Plan of <{summary}>>"


def test_users_names_stay_text():
    texts = [path.read_text() for path in programs("sgd_v1", ".txt")]
    renamed = [text.replace('"out_w', f'"{MARKUP}').encode() for text in texts]
    page = shown(blockmap.transpile(*renamed, pservers=1, trainers=1))
    assert MARKUP in [row[0] for row in rows(page)]
    assert page.find(".//img") is None


def test_warnings_follow_the_table_as_text():
    block_map = blockmap.transpile(*programs("line"), pservers=1, trainers=1).block_map
    page = shown(dataclasses.replace(block_map, warnings=(MARKUP,)))
    assert [note.text for note in page.iter("p")] == [f"Warning: {MARKUP}"]


def test_a_long_table_is_cut_and_says_so():
    plan = blockmap.transpile(
        *programs("two_optimizers"),
        pservers=600,
        trainers=1,
        min_block_size=1,
        policy="round-robin",
    )
    assert len(rows(shown(plan))) == 1 + 500
    assert shown(plan).findtext("p") == "These are the first 500 blocks; print() shows all."
    assert str(plan).count("table.block") == len(plan.block_map.variables["table"].blocks)
