"""The `with` statement, for whatever has a `close`."""

from typing import Self


class Closing:
    def close(self) -> object:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
