"""The built-in task: shopping lists, from English to Catalan.

    two red hats six old chairs  ->  dos barrets vermells sis cadires velles

Adjectives move behind their noun and agree with it. Items are drawn at random, so none can be guessed from the others:
each takes about 10 bits to remember, and a list can be as long as we like.
"""

import random

FEWEST_ITEMS, MOST_ITEMS = 2, 13


def _words(text: str) -> list[list[str]]:
    return [entry.split() for entry in text.split(",")]


# The English word, and then the Catalan one: masculine and feminine, or for a noun, with its gender.
NUMBERS = _words(
    "two dos dues, three tres tres, four quatre quatre, five cinc cinc, six sis sis, seven set set, eight vuit vuit,"
    "nine nou nou"
)
ADJECTIVES = _words(
    "red vermells vermelles, white blancs blanques, black negres negres, green verds verdes, blue blaus blaves,"
    "yellow grocs grogues, small petits petites, big grans grans, old vells velles, cheap barats barates"
)
NOUNS = _words(
    "hats barrets m, books llibres m, plates plats m, glasses gots m, knives ganivets m, pencils llapis m,"
    "coats abrics m, socks mitjons m, chairs cadires f, tables taules f, shirts camises f, shoes sabates f,"
    "cups tasses f, spoons culleres f, boxes caixes f, candles espelmes f"
)


def shopping_lists(count: int, seed: int) -> list[tuple[str, str]]:
    """All different, and of every length about equally often."""
    draw, pairs = random.Random(seed), dict[str, str]()
    while len(pairs) < count:
        english, catalan = [], []
        for _ in range(draw.randint(FEWEST_ITEMS, MOST_ITEMS)):
            number, adjective, noun = map(draw.choice, (NUMBERS, ADJECTIVES, NOUNS))
            form = 1 if noun[2] == "m" else 2
            english += [number[0], adjective[0], noun[0]]
            catalan += [number[form], noun[1], adjective[form]]
        pairs[" ".join(english)] = " ".join(catalan)
    return list(pairs.items())
