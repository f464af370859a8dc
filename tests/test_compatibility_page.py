"""docs/compatibility.md names all that is public, and gives each name its true status."""

import functools
import re
from pathlib import Path

import pytest

import poptorch_like as poptorch

PAGE = (Path(__file__).parent.parent / "docs" / "compatibility.md").read_text("utf-8")
OWNERS = {
    "`poptorch`": poptorch,
    "`Options`": poptorch.Options(),
    "`PoplarExecutor`": poptorch.PoplarExecutor,
}


def section(title):
    return PAGE.partition(f"# {title}\n")[2].partition("\n#")[0]


def names_in(text):
    return re.findall(r"`([\w.]+)`", text)


def statuses(title):
    rows = re.findall(r"^\|(.*?)\| (acts|hint|refused) \|", section(title), re.M)
    return {name: status for names, status in rows for name in names_in(names)}


def lookup(owner, name):
    return functools.reduce(getattr, name.split("."), owner)


def public_names(owner):
    names = set(poptorch.__all__) if owner is poptorch else set(dir(owner))
    names = {name for name in names if name[0] != "_"}
    if isinstance(owner, poptorch.Options):
        for prefix, group in owner._groups().items():
            names.discard(prefix)
            names |= {f"{prefix}.{name}" for name in vars(type(group)) if name[0] != "_"}
    return names


@pytest.mark.parametrize("title", OWNERS)
def test_the_page_and_the_code_have_the_same_names(title):
    listed = statuses(title)
    assert all(lookup(OWNERS[title], name) is not None for name in listed)
    assert public_names(OWNERS[title]) - {*listed, *names_in(section("Beyond PopTorch"))} == set()


def test_the_options_listed_as_hints_are_those_marked_so():
    for name, status in statuses("`Options`").items():
        is_hint = name.startswith("_Popart.") or hasattr(
            lookup(OWNERS["`Options`"], name), "is_hint"
        )
        assert status == ("hint" if is_hint else "acts"), name


def test_what_is_listed_as_refused_is():
    refused = [name for name, status in statuses("`poptorch`").items() if status == "refused"]
    assert refused
    for name in refused:
        with pytest.raises(poptorch.Error, match=f"{name} is not supported"):
            getattr(poptorch, name)(None, None)
