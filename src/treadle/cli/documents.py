import click


@click.group()
def documents() -> None:
    """documents."""
