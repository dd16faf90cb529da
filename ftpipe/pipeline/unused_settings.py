"""The policy for a setting that would have no effect: refuse it or, if it was inherited, drop it with a note.

A setting lists its conditions in `Rules.needs`. A condition depends either on another setting, or on a "fact":
something that is learned later, such as whether the rows have images. `enforce` runs when the config is composed, and
again wherever a fact becomes known.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ftpipe.pipeline.errors import Faults, InputError, did_you_mean
from ftpipe.pipeline.setting_declarations import Condition, Setting, settings_of, shown, value_of

# What is known, by a setting's key or a fact's condition. A function is called only if a setting depends on the answer.
Facts = Mapping[Any, Any]
# These are typed as `method=lora`, `device=cpu` and so on.
SELECTORS = ("method.name", "device.kind", "objective.name", "engine.name")


def only_with(key: str, *allowed: Any, **details: Any) -> Condition:
    """Declare that a setting may not be set at all, even to its default, unless `key` has an `allowed` value."""
    return with_value(key, *allowed, is_strict=True, **details)


def with_value(key: str, *allowed: Any, because: str = "", fix: str = "", **details: Any) -> Condition:
    """Declare that a setting has an effect only if the setting `key` equals or contains an `allowed` value."""
    typed = key.partition(".")[0] if key in SELECTORS else key
    fix = fix or f"use {typed}={' or '.join(map(shown, allowed))}"
    return Condition(key, f"with {typed}={{value}}{because}", fix, allowed=allowed, **details)


def not_with(key: str, *barred: Any, fix: str, because: str = "", **details: Any) -> Condition:
    """Declare that a setting has no effect if the setting `key` has a `barred` value."""
    cause = f"without {key}" if barred == (None,) else f"with {key}={{value}}{because}"
    return Condition(key, cause, fix, barred=barred, **details)


@dataclass(frozen=True)
class Given:
    """A setting's value to be checked, with its declaration and where it was set."""

    key: str
    value: Any
    declared: Setting
    # Completes "set ...", as in "in recipe quickstart". Empty once the layers are merged.
    origin: str = ""
    # Says whether the value was inherited, and so gives way to a condition on this subject.
    yields_to: Callable[[str], bool] = lambda subject: False


@dataclass(frozen=True)
class Unmet:
    """A setting that has no effect, together with the requirement that it fails."""

    given: Given
    condition: Condition
    cause: str
    entry: str = ""
    hint: str = ""


def enforce(
    settings: Iterable[Given], facts: Facts, warn: Callable[[str], None] | None = None, **details: Any
) -> dict[str, str]:
    """Raise for settings that have no effect, except inherited ones, which are returned as {key: note to print}."""
    dropped, faults = {}, Faults()
    for unmet in unmet_conditions(settings, facts, **details):
        given, condition = unmet.given, unmet.condition
        if given.yields_to(condition.subject):
            dropped[given.key] = drop_note(given.key, given.value, given.origin, f"it does not apply {unmet.cause}")
        elif condition.only_warns and warn:
            warn(f"{given.key} has no effect {unmet.cause}.")
        else:
            faults.found.append(_message(unmet))
    faults.raise_any()
    return dropped


def enforce_facts(
    settings: object, facts: Facts, section: str = "", warn: Callable[[str], None] | None = None, **details: Any
) -> None:
    """Raise if a non-default setting has no effect given `facts`, such as whether the data has images."""
    # Inherited settings cannot be dropped at this point, since cache keys are already based on them.
    enforce(changed_settings(settings, section), facts, warn, **details)


def enforce_command(typed: Iterable[str], reads: Collection[str], subject: str) -> None:
    """Raise if a key typed on the command line is not among the settings and sections that the command `reads`."""
    # `subject` names what the command works on, such as "a model".
    for key in typed:
        if not any(key == each or key.startswith(f"{each}.") for each in reads):
            raise refusal(key, Condition("the command", f"on {subject} here", f"set only {', '.join(sorted(reads))}"))


def changed_settings(settings: object, section: str = "") -> list[Given]:
    """Return the settings of a config, or of one `section` of it, that are not at their defaults."""
    schema: type = type(settings)
    prefix = f"{section}." if section else ""
    every = (Given(prefix + key, value_of(settings, key), declared) for key, declared in settings_of(schema).items())
    return [given for given in every if given.value != given.declared.default]


def unmet_conditions(settings: Iterable[Given], facts: Facts, **details: Any) -> Iterator[Unmet]:
    """Yield each setting that has no effect, judging only by what is known so far (`facts`)."""
    known = {name.subject if isinstance(name, Condition) else name: value for name, value in facts.items()}
    for given in settings:
        for condition in given.declared.rules.needs:
            if condition.subject not in known or not _is_concerned(given, condition):
                continue
            found = known[condition.subject]
            found = found() if callable(found) else found
            cause = condition.cause.format(value=shown(found), **details)
            if condition.is_per_entry:
                for name in given.value:
                    if name not in found:
                        yield Unmet(given, condition, cause, name, did_you_mean(name, found))
            elif not condition.holds(found):
                yield Unmet(given, condition, cause)
                break


def refusal(key: str, condition: Condition, **details: Any) -> InputError:
    """Return the "has no effect" error for `key`, for callers that test the condition themselves."""
    return InputError(_sentence(key, condition.cause.format(**details), "Remove it", condition.fix))


def drop_note(key: str, value: Any, origin: str, reason: str) -> str:
    # A mapping may be a whole inline recipe.
    setting = key if isinstance(value, dict) else f"{key}={shown(value)}"
    return f"Dropped {setting} (set {origin}): {reason}."


def _is_concerned(given: Given, condition: Condition) -> bool:
    """Return whether a setting's current value makes it subject to `condition`. A default value usually does not."""
    if condition.is_strict and given.origin:
        return True
    items: Sequence[Any] = given.value if isinstance(given.value, list) else [given.value]
    if condition.for_values:
        return any(item in condition.for_values for item in items)
    return given.value not in (given.declared.default, None, "", {}, *condition.except_values)


def _message(unmet: Unmet) -> str:
    given, condition = unmet.given, unmet.condition
    key, default = (f"{given.key}.{unmet.entry}", None) if unmet.entry else (given.key, given.declared.default)
    name = f"{key}={shown(given.value)}" if condition.for_values and not given.origin else key
    if given.origin:
        return _sentence(f"{name} ({given.origin})", unmet.cause, "Remove it", condition.fix)
    # It may come from a recipe, which an override can undo.
    return _sentence(name, unmet.cause, f"Remove it ({key}={shown(default)})", condition.fix) + unmet.hint


def _sentence(name: str, cause: str, undo: str, fix: str) -> str:
    return f"{name} has no effect {cause}. {undo}, or {fix}." if fix else f"{name} has no effect {cause}. {undo}."
