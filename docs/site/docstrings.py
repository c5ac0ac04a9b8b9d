"""Put the docstrings in the exact form of Google's style that the reference is made from."""

import re

import griffe


class GoogleStyle(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None:
            return
        text = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
        # Arguments may share a line, as in "scale, centre: …", where a plain space would mark a type.
        shared_names = re.compile(r"^    \w+(, \w+)+:", re.MULTILINE)
        obj.docstring.value = shared_names.sub(lambda names: names[0].replace(", ", ",\N{NO-BREAK SPACE}"), text)
