"""Starts `moe-perf`, whose imports need an extra."""

from moe_client.terminal import explaining_extras


def main() -> None:
    with explaining_extras():
        from moe_perf.cli import app
    app()


if __name__ == "__main__":
    main()
