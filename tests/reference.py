"""Write docs/reference.md from the public docstrings: python -m tests.reference"""

import dataclasses
import inspect
import re
import textwrap

import keras_bn
import keras_bn_export
from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
HEAD = """# Reference

Every public name of `keras_bn` and `keras_bn_export`. `make reference` writes this page from the
docstrings. The command's options are under [Export](export.md#options).
"""
PUBLIC = {
    package.__name__: {name: getattr(package, name) for name in package.__all__}
    for package in (keras_bn, keras_bn_export)
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.M)


def entries(body):
    """The `name: text` items of a section."""
    items = re.split(r"\n(?=\S)", textwrap.dedent(body).strip())
    return [tuple(" ".join(item.split()).split(": ", 1)) for item in items]


def rendered(section):
    title, body = section.groups()
    if title in ("Returns", "Yields"):
        return f"{title}: {textwrap.dedent(body)}"
    heading = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}[title]
    rows = [f"| `{name}` | {text} |" for name, text in entries(body)]
    return "\n".join([f"| {heading} | |", "|---|---|", *rows, ""])


def call(name, thing):
    """How it is called, without annotations; nothing for a result or an error."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    if is_error or dataclasses.is_dataclass(thing):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    text = re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{plain}")
    return "```\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```\n\n"


def page():
    parts = [HEAD]
    for package, names in PUBLIC.items():
        parts.append(f"## {package}\n")
        for name in sorted(names, key=lambda name: (dataclasses.is_dataclass(names[name]), name)):
            if package == "keras_bn" or name not in PUBLIC["keras_bn"]:
                text = SECTION.sub(rendered, inspect.cleandoc(names[name].__doc__) + "\n")
                parts.append(f"### {name}\n\n{call(name, names[name])}{text}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
