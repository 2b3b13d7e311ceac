from lightning_dp.cli.arguments import Commands


def add_command(commands: Commands) -> None: ...
