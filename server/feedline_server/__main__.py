"""`python -m feedline_server` is the `feedline` command."""

from feedline_server.cli import main

if __name__ == "__main__":
    main()
