import click


@click.group()
def memory() -> None:
    """memory."""
