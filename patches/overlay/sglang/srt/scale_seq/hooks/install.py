"""Installs the table's hooks, in each process that reads a Hidden Decoding model's config.

sglang's own registry would log a hook that fails and go on, and some processes never load it.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sglang.srt.scale_seq.compat.release import RELEASE
from sglang.srt.scale_seq.compat.releases import within
from sglang.srt.scale_seq.errors import Refused
from sglang.srt.scale_seq.hooks import HOOKS
from sglang.srt.scale_seq.hooks.row import Hook
from sglang.srt.scale_seq.hooks.wrapping import wrap


@dataclass(frozen=True)
class _Site:
    hook: Hook
    parameters: str
    owner: Any  # a module or a class
    name: str
    ours: Callable[..., Any]

    def attach(self, owner: Any) -> None:
        found = inspect.getattr_static(owner, self.name)
        hooked: Any = wrap(_function(found), self.hook.kind, self.ours)
        hooked.scale_seq_hooks = (*_hooks_on(found), self.hook)
        if isinstance(found, classmethod | staticmethod):
            hooked = type(found)(hooked)
        setattr(owner, self.name, hooked)
        if inspect.ismodule(owner):
            _rebind(found, hooked)

    def check(self, found: Any, described_as: str) -> None:
        if (parameters := _parameters(_function(found))) != self.parameters:
            raise _misfit(
                self.hook, f"{described_as} takes ({parameters}), not ({self.parameters})"
            )


def install() -> None:
    """Stop the start unless every hook fits. A later call covers the classes defined since."""
    for site in _sites():
        if not _is_hooked(site.owner, site):
            site.attach(site.owner)
        for subclass in _subclasses(site.owner):
            override = inspect.getattr_static(subclass, site.name)
            if not (_is_hooked(subclass, site) or _calls_parent(override, site.name)):
                site.check(override, f"its override in {subclass.__qualname__}")
                site.attach(subclass)


@functools.cache
def _sites() -> list[_Site]:
    """Reversed, so that a target's first row is its outermost hook."""
    return [
        _locate(hook, parameters)
        for hook in reversed(HOOKS)
        for specifiers, parameters in hook.releases.items()
        if within(specifiers)
    ]


def _locate(hook: Hook, parameters: str) -> _Site:
    module, _, path = hook.target.partition(":")
    classes, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{classes}")
        found = inspect.getattr_static(owner, name)
    except (ImportError, AttributeError) as error:
        raise _misfit(hook, f"it is missing ({error})") from None
    ours = pkgutil.resolve_name(f"sglang.srt.scale_seq.{hook.function}")
    site = _Site(hook, parameters, owner, name, ours)
    site.check(found, "it")
    return site


def _misfit(hook: Hook, fault: str) -> Refused:
    return Refused(
        f"the hook {hook.function} cannot go on {hook.target}: {fault}; restore it as in sglang "
        f"{RELEASE}, or correct its row in scale_seq/hooks/."
    )


def _function(found: Any) -> Any:
    return getattr(found, "__func__", found)


def _hooks_on(found: Any) -> tuple[Hook, ...]:
    return getattr(_function(found), "scale_seq_hooks", ())


def _is_hooked(owner: Any, site: _Site) -> bool:
    return site.hook in _hooks_on(inspect.getattr_static(owner, site.name))


def _parameters(function: Any) -> str:
    """As the table spells them."""
    if not callable(function):
        return "no call"
    bare = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace(", /", "")


def _subclasses(owner: Any) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(owner) if isinstance(owner, type) else []
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _calls_parent(override: Any, name: str) -> bool:
    """An override that names the method reaches the hook through its parent."""
    code = getattr(inspect.unwrap(_function(override)), "__code__", None)
    return code is not None and name in code.co_names


def _rebind(function: Any, hooked: Any) -> None:
    """Reach the modules that have imported the function by name."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("sglang."):
            for name in [name for name, value in vars(module).items() if value is function]:
                setattr(module, name, hooked)
