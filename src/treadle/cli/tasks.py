import click


@click.group()
def tasks() -> None:
    """tasks."""
