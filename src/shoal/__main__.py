"""`python -m shoal` is the `shoal` command."""

from shoal.cli import app

if __name__ == "__main__":
    app(prog_name="shoal")
