import click


@click.group()
def schedules() -> None:
    """Schedules."""
