import click


@click.command()
def interject() -> None:
    """Interject."""
