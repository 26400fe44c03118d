"""People's files as streams of rows, read and written in bounded memory."""

from mirada.tables.formats import READABLE, WRITABLE
from mirada.tables.reading import read_table
from mirada.tables.rows import Column, Dialect, Row, Table
from mirada.tables.writing import Writer, write_table

__all__ = ["READABLE", "WRITABLE", "Column", "Dialect", "Row", "Table", "Writer", "read_table", "write_table"]
