import click


@click.group()
def skills() -> None:
    """skills."""
