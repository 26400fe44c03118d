"""The parts of a text that are not language: addresses, tags, code and placeholders."""

import html
import re
from typing import Any, Literal, NamedTuple

BLOCK_TAGS = (
    "address|article|aside|blockquote|body|br|button|caption|dd|div|dl|dt|figcaption|footer|form|h[1-6]|head|header|hr"
    "|html|label|li|main|nav|ol|option|p|section|table|tbody|td|tfoot|th|thead|title|tr|ul"
)
ATTRIBUTES = r"""(?:\s(?:[^<>"']|"[^"<]*"|'[^'<]*')*+)?/?>"""
IN_ADDRESS = r"""[^\s<>"`()\[\]“”«»\u3000-\u303f\uff00-\uffef]"""
ADDRESS_REST = rf"(?:{IN_ADDRESS}|\({IN_ADDRESS}*+\)|\[{IN_ADDRESS}*+\])*(?<![.,;:!?'’*])"

BLOCKS = (
    r"^[ \t]*+(?P<fence>```|~~~)[^`\n]*+$(?s:.*?)(?:^[ \t]*+(?P=fence)[`~]*|\Z)",
    r"<!--(?s:.*?)(?:-->|\Z)|<[!?][A-Za-z][^<>]*+>",
    rf"(?i:<(?P<raw>pre|script|style){ATTRIBUTES}(?s:.*?)(?:</(?P=raw)>|\Z))",
    rf"(?i:</?(?:{BLOCK_TAGS}){ATTRIBUTES})",
    r"(?<!\S)\|(?!\S)|(?<=[^\s>])\t++(?=\S)",  # between a table's cells
)
WORDS = (
    r"(?i:<(?P<code>code|kbd|samp)\b[^<>]*+>(?:[^<]|<(?!/?(?P=code)))*+</(?P=code)>)",
    r"``[^`\n]++(?:`[^`\n]++)?(?:`[^`\n]++)?``|`[^`\n]++`",
    rf"(?a:(?<![\w+.-]))(?:[A-Za-z][A-Za-z0-9+.-]*+://|mailto:|www\.){ADDRESS_REST}",
    r"(?a:<[\w.+-]++[@:][^\s<>]++>|(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)++)",  # e-mail
    rf"(?a:(?<![\w.-])(?:[\w-]++\.)+(?:com|org|net|edu|gov|io|dev|eu|cat|es|de|fr|uk)\b)(?:[/?#]{ADDRESS_REST})?",
    r"(?a:(?<![\w/.<])(?:~|\.\.?)?/[\w.-]++/[\w./-]*[\w/]|\b[A-Z]:\\[\w.\\-]*\w)",  # paths
    r"(?a:(?<![\w./-])[\w/-]++\.(?:txt|csv|json|ya?ml|toml|xml|html?|md|py|js|sh|pdf|docx?|xlsx?|png|jpe?g|zip|exe)\b)",
    r"\{\w++, *+[a-z]++(?:,(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)?\}|\{ ++[\w.]++ ++\}",  # as in ICU's messages
    r"\{\{[^{}\n]*+\}\}|\{%[^{}\n]*+\}|[$%#]?\{[^\s{}]*+\}|\$[A-Z_]{2}\w*+",  # placeholders, as in templates
    r"(?a:(?<!\d)%(?:\d+\$|\(\w+\))?[-+#0]?\d*(?:\.\d+)?l{0,2}[sdifxXug@](?![a-z]{2}))",  # printf's
    r"(?a:(?<![\w%])%(?:\d\b|\w+%))",
    r"(?a:(?<![\w-])--[a-z][\w-]*+|(?<![\w&])[@#][A-Za-z]\w*+)",  # flags, handles and hashtags
    r"(?a:(?<![\w.])(?:[A-Za-z_][\w.]*+\(\)|_*+[A-Za-z][A-Za-z0-9]*+_++[A-Za-z0-9]\w*+))",  # call(), snake_case
    r"(?P<entity>&#?\w{2,8};)",
)
TAGS = (
    rf"</?[A-Za-z0-9][\w:.-]*+{ATTRIBUTES}",
    rf"!?\[(?=[^\[\]]*+\]\()|\]\({ADDRESS_REST}(?: \"[^\"\n]*+\")?\)",  # around a link's text in Markdown
    r"\*{2,}|~~|(?<![\w*])\*(?=\w)|(?<=\w)\*(?![\w*])",
)
MARGIN = r"^[ \t]*+>(?:[ \t]*+>)*+"  # of quoted lines
KINDS = {"block": BLOCKS, "margin": (MARGIN,), "word": WORDS, "tag": TAGS}
ANY = re.compile("|".join(f"(?P<{kind}>{'|'.join(forms)})" for kind, forms in KINDS.items()), re.MULTILINE)


class Verbatim(NamedTuple):
    """A block stands between sentences, a word has a part in one, a tag clings to words, and a margin starts a line."""

    start: int
    end: int
    kind: Literal["block", "word", "tag", "margin"]


def verbatim(text: str) -> list[Verbatim]:
    closed, spans = set(re.findall(r"</([\w:.-]++)>", text)), []
    for match in ANY.finditer(text):
        # <name> with no </name> is a placeholder.
        lone = (tag := re.fullmatch(r"<([\w:.-]{2,}+) ?/?>", match[0])) and tag[1] not in closed
        kind: Any = "word" if lone and match.lastgroup == "tag" else match.lastgroup
        if not (match["entity"] and _spells(match["entity"])):
            spans.append(Verbatim(*match.span(), kind))
    return spans


def blanked(text: str, spans: list[Verbatim]) -> str:
    """The text as its sentences should be looked for in, with every character at its place."""
    pieces, at = [], 0
    for start, end, kind in spans:
        pieces += [text[at:start], {"block": "\u2029", "word": "X"}.get(kind, "").ljust(end - start)]
        at = end
    return "".join(pieces) + text[at:]


def with_letters(text: str) -> str:
    """Entities that are part of a word, such as &eacute;, written out."""
    return re.sub(r"&#?\w{2,8};", lambda entity: html.unescape(entity[0]) if _spells(entity[0]) else entity[0], text)


def _spells(entity: str) -> bool:
    return (character := html.unescape(entity)).isalpha() or character in ("'", "’")
