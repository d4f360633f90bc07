"""Printing a report as one table with a line below it, in a terminal or in a notebook."""

from __future__ import annotations

import html


class Tabulated:
    def summary(self) -> str:
        raise NotImplementedError

    def _rows(self) -> list[dict[str, object]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (self._table("simple"), self.summary())))

    def _repr_html_(self) -> str:
        return f"{self._table('html')}<p>{html.escape(self.summary())}</p>"

    def _table(self, style: str) -> str:
        from tabulate import tabulate  # slow to import, and only needed for display

        rows = self._rows()
        return str(tabulate(rows, "keys", style, disable_numparse=True)) if rows else ""
