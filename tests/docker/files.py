"""The compose file and the Dockerfiles, read as Docker reads the features that they use."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
_INNERMOST = re.compile(r"\$\{(\w+)(:?)-([^${}]*)\}")


def services(environment):
    """The compose file's services, with its variables filled in."""

    def value(match):
        name, colon, default = match.groups()
        given = environment.get(name)
        return default if given is None or (colon and not given) else given

    text = (ROOT / "docker/compose.yaml").read_text()
    while _INNERMOST.search(text):
        text = _INNERMOST.sub(value, text)
    return yaml.safe_load(text)["services"]


def instructions(service, name):
    """The arguments of each such instruction in the last stage of a service's Dockerfile."""
    if "build" not in service:
        return []
    text = (ROOT / service["build"]["dockerfile"]).read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text.rpartition("\nFROM ")[2], re.MULTILINE)
