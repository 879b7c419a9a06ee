"""The schema, as the numbered steps in schema/. A released step never changes: add another."""

from importlib import resources

HAS_DELETION, HAS_ARTIFACTS = 3, 4  # the first formats that do
MIGRATIONS: tuple[tuple[str, str], ...] = tuple(
    (file.name[3:].removesuffix(".sql").replace("_", " "), file.read_text("utf-8"))
    for file in sorted((resources.files(__package__) / "schema").iterdir(), key=lambda f: f.name)
    if file.name.endswith(".sql")
)
