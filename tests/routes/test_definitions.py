"""Routes as they are written, in the file and in the builder, and the mistakes in them."""

import contextlib
import enum
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mop
from ipc import codec
from mop import Route
from mop.config.application import load
from mop.config.file import ConfigError
from mop.route_model import branches, formats
from mop.route_model.hops import FanHop, ForkHop, SplitHop, inside
from mop.route_model.plan import plan
from mop.route_model.run import Run
from mop.routes.offers import no_such_step
from worker_runtime.route import item_from_the_file


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("definitions") / "mop.toml"

    def read(*entries):
        others = 'workers.w.target = "app:W"\nroutes.sub.steps = ["a", "b"]\n'
        path.write_text(f"{others}routes.r.steps = {toml(list(entries))}\n")
        return load(str(path)).routes

    return read


def built(*entries):
    route = Route("r")
    for entry in entries:
        options = dict(entry) if isinstance(entry, dict) else {"step": entry}
        kind = next(key for key in ("step", "route", "parallel", "choose", "split") if key in options)
        getattr(route, kind)(options.pop(kind), **options)
    return route


def planned(route, known):
    """As MOP gets it from a client."""
    return plan(codec.decode(codec.encode(route.definition())), known)


names = st.sampled_from(["a", "b", "é.1:x-y"])
modes = st.sampled_from(["sync", "async", "detached"])
leaves = st.one_of(
    st.fixed_dictionaries({kind: what}, optional={"mode": modes}).flatmap(
        lambda entry: st.sampled_from([entry, entry | {"each": True}, entry | {"each": "k", "tolerate": 2}])
    )
    for kind, what in [("step", names), ("route", st.just("sub"))]
)


def shapes(inner):
    def named(entries):
        return [entry | {"name": f"n{place}"} for place, entry in enumerate(entries)]

    weights = st.dictionaries(names | st.just("sub"), st.integers(1, 9) | st.just(0.5), min_size=1)
    cases = st.dictionaries(
        st.sampled_from(["*", "true", "1", "a b", ""]), inner | names, min_size=1, max_size=3
    )
    return st.one_of(
        st.fixed_dictionaries(required, optional={"mode": modes, "name": names})
        for required in [
            {"parallel": st.lists(inner, min_size=1, max_size=3).map(named), "tolerate": st.integers(0, 1)},
            {"choose": st.just("k"), "cases": cases},
            {"split": weights},
        ]
    )


entries = st.recursive(leaves, shapes, max_leaves=6)


def ids_in_one_run(hops):
    """Parts and children are runs of their own."""
    for hop in hops:
        yield hop.id
        for chain in inside(hop):
            found = list(ids_in_one_run(chain))
            assert len(found) == len(set(found))
            yield from () if isinstance(hop, FanHop | ForkHop) else found


@given(st.lists(entries | names, min_size=1, max_size=4))
def test_the_file_and_the_builder_give_the_same_hops_with_distinct_ids_that_survive_storage(read, written):
    known = read(*written)
    name, hops = plan("r", known)
    assert planned(built(*written), known) == (name, hops)
    ids = list(ids_in_one_run(hops))
    assert len(ids) == len(set(ids))
    run = Run(2, "x", name, hops, b"", "")
    assert formats.read(Run, formats.write(run)) == run


keys = st.sampled_from(
    ["step", "route", "parallel", "choose", "split", "mode", "each", "tolerate", "cases", "name", "stpe"]
)
junk = st.recursive(
    st.sampled_from(["a", "sub", "r", "sync", "", "a b", "nan", True, False, 0, 1, -1, 0.5, 1e308, 10**400]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys | names, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=300)
@given(entries, keys, junk)
def test_any_slip_gives_a_route_or_a_mistake_with_its_place(entry, key, value):
    for written in (entry | {key: value}, value, {"choose": "k", "cases": {"x": entry | {key: value}}}):
        try:
            item = item_from_the_file(written, "here")
        except mop.Invalid as error:
            assert str(error).startswith("here")
            continue
        with contextlib.suppress(mop.NotFound):
            assert plan("top", {"top": [item], "sub": [("step", "a", "async")]})[1]


def nested(depth):
    return {"choose": "k", "cases": {"*": nested(depth - 1)}} if depth else "a"


MISTAKES = [
    ({"step": "a", "each": 1}, "each: must be true, or the key"),
    ({"step": "a", "each": ""}, "each: must be true, or the key"),
    ({"step": "a", "tolerate": 1}, "tolerate: counts failed parts"),
    ({"step": "a", "each": True, "tolerate": -1}, "tolerate: must be a whole number"),
    ({"step": "a", "each": True, "tolerate": True}, "tolerate: must be a whole number"),
    ({"step": "a", "each": True, "tolerate": "5%"}, "tolerate: must be a whole number"),
    ({"step": "a", "mode": "later"}, "mode: must be sync, async or detached"),
    ({"step": "a[0]"}, "cannot name a step"),
    ({"parallel": []}, "parallel: needs a list"),
    ({"parallel": ["a", "a"]}, "two results would have the key a"),
    ({"parallel": ["a", {"split": {"b": 1}}]}, "parallel[1]: needs a name"),
    ({"parallel": [["a"], "b"]}, "parallel[0].step: ['a'] cannot name a step"),
    ({"parallel": [{"step": "a", "eahc": True}]}, "parallel[0].eahc: unknown key; did you mean each?"),
    ({"parallel": [{"step": "a", "route": "sub"}]}, "parallel[0]: needs one of"),
    ({"parallel": [{"step": "a", "cases": {}}]}, "parallel[0].cases: needs choose"),
    ({"parallel": ["a"], "name": "a b"}, "name: 'a b' cannot name"),
    ({"parallel": [{"route": "nowhere"}]}, "no route named 'nowhere'"),
    ({"choose": "", "cases": {"x": "a"}}, "choose: must be a key"),
    ({"choose": "k", "cases": {}}, "cases: needs a table"),
    ({"choose": "k", "cases": {"x": ["a", "b"]}}, "cases.x.step: ['a', 'b'] cannot name a step"),
    ({"split": ["a", "b"]}, "split: needs a table"),
    ({"split": {}}, "needs a weight above 0"),
    ({"split": {"a": 0}}, "needs a weight above 0"),
    ({"split": {"a": -1, "b": 2}}, "split.a: must be a number from 0"),
    ({"split": {"a": "90%"}}, "split.a: must be a number from 0"),
    ({"split": {"a": 1e308, "b": 1e308}}, "split.a: must be a number from 0"),
    (nested(21), "nests more than 20 deep"),
    ({"parallel": [f"s{n}" for n in range(1001)]}, "more than 1,000 steps"),
]


@pytest.mark.parametrize(("entry", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_named_alike_in_the_file_and_in_the_builder(read, entry, words):
    with pytest.raises(ConfigError) as in_the_file:
        read("a", entry)
    with pytest.raises((mop.Invalid, mop.NotFound)) as in_the_builder:
        planned(built("a", entry), read("a"))
    assert "routes.r" in str(in_the_file.value)
    assert words in str(in_the_file.value) and words in str(in_the_builder.value)


@pytest.mark.parametrize(
    "entry",
    [{"route": "r", "each": True}, {"split": {"r": 1}}, {"choose": "k", "cases": {"x": {"route": "r"}}}],
)
def test_a_cycle_through_a_shape_is_refused(read, entry):
    with pytest.raises(ConfigError, match="cycle: r -> r"):
        read(entry)


def test_the_files_numbers_and_modes_may_come_from_variables(read, monkeypatch):
    monkeypatch.setenv("SHARE", "2.5")
    written = {"step": "a", "each": True, "tolerate": "${SPARE:-3}", "mode": " Sync"}
    assert read({"parallel": [written]}, {"split": {"a": "${SHARE}"}}) == read(
        {"parallel": [written | {"tolerate": 3, "mode": "sync"}]}, {"split": {"a": 2.5}}
    )


def test_what_only_the_builder_can_say():
    kinds = enum.Enum("Kind", {"PDF": "pdf"})
    route = Route("r").parallel(name for name in "ab").choose("k", {kinds.PDF: "a", False: "a", -1: "b"})
    assert [list(hop.branches) for hop in planned(route, {})[1]] == [["a", "b"], ["pdf", "false", "-1"]]
    for cases in ({None: "a"}, {1.5: "a"}, {1: "a", "1": "b"}):
        with pytest.raises(mop.Invalid, match="cannot be a case"):
            Route("r").choose("k", cases)
    with pytest.raises(mop.Invalid, match="contains itself"):
        route.parallel(route).definition()
    with pytest.raises(mop.Invalid, match="empty has no steps"):
        Route("r").split({Route("empty"): 1}).definition()
    with pytest.raises(mop.Invalid, match="named a twice"):
        Route("r").split({Route("a").step("b"): 1, "a": 1})


def test_a_name_in_a_split_that_is_both_a_step_and_a_route_stops_the_start(app):
    code = "class W(mop.Worker):\n    @mop.step\n    def a(self, payload): pass"
    app.write(
        'workers.w.target = "app:W"\nroutes.a.steps = ["a"]\nroutes.r.steps = [{ split = { a = 1 } }]', code
    )
    checked = app.cli("check")
    assert (checked.returncode, app.launch().wait()) == (2, 2)
    assert all("routes.r: a, in a split, names both" in text for text in (checked.stderr, app.text))


@given(
    st.lists(st.just(0.0) | st.floats(0, 2**62) | st.just(5e-324), min_size=1).filter(any),
    st.uuids().map(str),
)
def test_a_split_never_draws_a_branch_without_weight(weights, run_id):
    hop = SplitHop("split", {str(place): place for place in range(len(weights))}, tuple(weights))
    assert weights[branches.drawn(hop, run_id)] > 0


def test_likely_slips_are_named_or_understood():
    for text, each in [("true", True), ("True ", True), ("Files", "Files")]:
        assert item_from_the_file({"step": "a", "each": text}, "r")[3] == {"each": each}
    for slip in ("jion", "dup.join", "dup:jion", "scanner.join"):
        assert "did you mean join?" in no_such_step(slip, ["scan", "scanner", "join"])
    assert "did you mean" not in no_such_step("load", ["scan", "join"])
    with pytest.raises(mop.Invalid, match="for steps in a row, make a route"):
        item_from_the_file({"parallel": [["a", "b"], "c"]}, "r")
    with pytest.raises(mop.Invalid, match="give the step's name, as in 'len'"):
        mop.Route("r").step(len)
