"""English that is written one way and said another: abbreviations, Roman numerals, web addresses and signs.

wetext leaves most of these as they are.
"""

import regex
from regex import Match

from omnitriton.text.english_numbers import APOSTROPHE, DASH, MONTH, MONTHS, NTH, STREET, STREETS
from omnitriton.text.number_words import digits, number, ordinal, read
from omnitriton.text.rewriter import rule

TITLES = {  # before a name
    **{"Mr": "Mister", "Mrs": "Missus", "Ms": "Miz", "Dr": "Doctor", "Prof": "Professor", "Rev": "Reverend"},
    **{"Capt": "Captain", "Gen": "General", "Lt": "Lieutenant", "Sgt": "Sergeant", "Col": "Colonel", "Maj": "Major"},
    **{"Adm": "Admiral", "Gov": "Governor", "Sen": "Senator", "Rep": "Representative", "Pres": "President"},
    **{"Hon": "Honorable", "Fr": "Father", "St": "Saint", "Mt": "Mount", "Ft": "Fort"},
}
PLACES = {  # after a name
    **{"St": "Street", "Ave": "Avenue", "Rd": "Road", "Blvd": "Boulevard", "Dr": "Drive", "Ln": "Lane"},
    **{"Ct": "Court", "Pl": "Place", "Pkwy": "Parkway", "Jr": "Junior", "Sr": "Senior", "Bros": "Brothers"},
    **{"Inc": "Incorporated", "Ltd": "Limited", "Corp": "Corporation", "Co": "Company"},
}
LABELS = {  # before a number
    **{"no": "number", "nos": "numbers", "p": "page", "pp": "pages", "vol": "volume", "ch": "chapter", "fig": "figure"},
    **{"eq": "equation", "apt": "apartment", "ste": "suite", "hwy": "highway", "ext": "extension", "tel": "telephone"},
    **{"c": "circa", "ca": "circa", "est": "established"},
}
PHRASES = {"e.g.": "for example", "i.e.": "that is", "vs.": "versus", "vs": "versus", "cf.": "compare"}
PHRASES |= {"approx.": "approximately", "dept.": "department", "w/o": "without", "w/": "with", "and/or": "and or"}
PHRASES |= {"n/a": "not applicable", "km/h": "kilometers per hour", "ctrl": "control", "cmd": "command"}
ENDINGS = {"etc": "et cetera", "Ph.D": "PhD"}  # which may also end a sentence
DAYS = {day[:3]: day for day in ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")}
COMPASS = {"N": "North", "S": "South", "E": "East", "W": "West"}
SIGNS = {"&": "and", "@": "at", "=": "equals", "+": "plus", "%": "percent", "\xd7": "times", "÷": "divided by"}
SIGNS |= {"±": "plus or minus", "≈": "approximately", "≠": "is not equal to", "≤": "at most", "≥": "at least"}
SIGNS |= {"→": "to", "§": "section", "°": "degrees", "√": "the square root of", "©": "copyright", "®": "", "™": ""}
IN_ADDRESS = {".": "dot", "/": "slash", "@": "at", "-": "dash", "_": "underscore", ":": "colon", "+": "plus"}
IN_ADDRESS |= {"?": "question mark", "=": "equals", "&": "and", "#": "hash", "%": "percent", "www": "W W W"}
SUFFIXES = (
    "com|org|net|edu|gov|io|ai|dev|app|co|uk|de|fr|ca|au|eu|info|tv|"
    "txt|md|pdf|docx?|xlsx?|csv|json|ya?ml|toml|xml|html?|css|js|ts|py|sh|exe|zip|png|jpe?g|gif|mp[34]|wav|log|env"
)
NUMBERED = (
    "chapter|part|book|volume|vol\\.|act|scene|section|article|title|phase|stage|type|class|level|grade|tier|round|"
    "appendix|table|figure|episode|canto|psalm|war|bowl|mark|series|division|schedule|unit|lesson"
)
RULERS = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Mary|Louis|Philip|Napoleon|Frederick|Wilhelm|Peter|"
    "Catherine|Nicholas|Alexander|Ivan|John|Paul|Pius|Leo|Benedict|Gregory|Ramses|Ramesses|Felipe|Ferdinand|Constantine"
)
ROMAN = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})(?![\w'\u2019-]|\.\w)(?<=[IVXLCDM])"
ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
OPENERS = r"(?:The|A|An|I|It|He|She|We|They|You|This|That|There|Then|But|And|In|On|If|Please|My|Our|What|How|So)\b"
SURNAME = rf" (?![NSEW]{{1,2}}\b|{OPENERS}|Apt|Suite)[A-Z]"
AFTER_A_RULER = r"(?:was|of|in|and|had|never|ruled|reigned|died|became|came)\b"
WEEKDAY = rf"(?:{'|'.join(DAYS)})(?:s|rs?)?\b"
STOP = rf"(?:\.(?! ?$| {OPENERS}|[\"\u201d]))?"  # an abbreviation's, unless it seems to end the sentence too


def _any(words: dict[str, str]) -> str:
    return "|".join(map(regex.escape, words))


TRIGGER = rf"[{''.join(SIGNS)}#<>~*^/:_]|!=|->|(?<=[0-9 ])x(?![a-z])|(?<=[a-z])[-\u2013](?=[A-Z])"
WORD_TRIGGER = (
    rf"[\w+-]{{1,64}}(?:[.@]\w|://)|[A-Z]{{1,8}}\b|v[0-9]|(?i:{_any(LABELS)})\.|w/|and/or|[Nn]/[Aa]|km/h|(?i:vs|approx|dept|cf|etc|ctrl|cmd)\b"
    rf"|(?:{_any(TITLES | PLACES)}|Apt|{WEEKDAY}|{'|'.join(month[:3] for month in MONTHS)}|Sept)\b"
)


def _address(match: Match) -> str:
    parts = regex.findall(r"[^\W\d_]+|[0-9]+|.", match[1].rstrip("/"))
    return " ".join(_address_part(part) for part in parts)


def _address_part(part: str) -> str:
    if part.isdecimal():
        return number(part) if len(part) <= 2 else digits(part)
    return IN_ADDRESS.get(part, part.upper() if part in ("io", "ai", "uk", "eu", "au", "ca", "de", "edu") else part)


def _roman(numeral: str) -> int:
    values = [ROMAN_VALUES[letter] for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))


def _counted(match: Match) -> str:
    return number(str(_roman(match[0])))


def _month(match: Match) -> str:
    return next(month for month in MONTHS if month.startswith(match[0][:3]))


def _state(match: Match) -> str:
    """wetext knows the states, but only in a whole address."""
    words = regex.search(r"Town, ([A-Z][a-z]+(?: [A-Z][a-z]+)?) one two", read(f"1 Main St, Town, {match[0]} 12345"))
    return words[1] if words else match[0]


ADDRESS = rule(
    rf"(?:https?://|(?=www\.|[\w.+-]+@[\w-]+\.\w|[\w.-]+\.(?:{SUFFIXES})\b))([\w./@:+?=&#%-]*[\w/])", _address
)
ABBREVIATIONS = [
    rule(  # Baker St., Acme Inc. But in "Ask Dr. Lee" it is a title, unless a house's number came before
        rf"(?<=[^.!?\n] (?!{OPENERS})[A-Z]\w+,? |[0-9]{NTH} )({_any(PLACES)})\b{STOP}(?!-)"
        rf"(?<!(?:Dr|St)\.?(?={SURNAME})(?<![0-9]\w* (?:[A-Z][\w.]* ){{0,3}}\S+))",
        lambda match: PLACES[match[1]],
    ),
    rule(rf"({_any(TITLES)})(?:\.|(?<=Mrs?|Ms|Dr|St|Mt|Prof))(?= (?:[A-Z]|and\b|&))", lambda match: TITLES[match[1]]),
    rule(rf"(?<=[\w&],? )({_any(PLACES)})(?=\.){STOP}", lambda match: PLACES[match[1]]),
    rule(
        rf"(?<!(?:is|said) (?=no))(?i:({_any(LABELS)})(?:\.|(?<=apt)))(?= ?[0-9]| [IVX]{{2}})",
        lambda match: LABELS[match[1].lower()],
    ),
    rule(rf"(?i)(?:{_any(PHRASES)})(?!\w)", lambda match: PHRASES[match[0].lower()]),
    rule(rf"({_any(ENDINGS)})\b{STOP}", lambda match: ENDINGS[match[1]]),
    rule(r"(?<=[A-Z]\w+ )v\.(?= [A-Z])", "versus"),
    rule(r"v(?=[0-9])", "version"),
    rule(rf"{MONTH}(?={DASH}{MONTH})|(?<={MONTH}{DASH}){MONTH}", _month),
    rule(rf"{MONTH}(?= '?[0-9])|(?<=[0-9]{NTH}? )(?={MONTH})\w+{STOP}", _month),
    rule(  # Tue, Oct 3; Mon-Fri
        rf"{WEEKDAY}(?:\.?(?=,? (?:[0-9]|{MONTH})| ?{DASH} ?{WEEKDAY})|(?<={WEEKDAY} ?{DASH} ?\w+))",
        lambda match: DAYS[match[0][:3]],
    ),
    rule(rf"(?<=\b(?:{WEEKDAY}|\w+day|{MONTH})){DASH}(?={_any(DAYS)}|{MONTH})", "to"),
    rule(
        rf"(?<=[0-9] )[NSEW]\b\.?(?={STREET})|(?<=\b(?:{STREETS})\.? )[NS][EW]\b|(?<=° ?)[NSEW]\b",
        lambda match: " ".join(COMPASS[letter] for letter in match[0].rstrip(".")),
    ),
    rule(
        rf"(?<!\.)[NSEW]\b\.?(?= [0-9]+{NTH} )|(?<=\b(?:the|[Ww]inds?|mph|miles|km) )[NS][EW]\b",
        lambda match: "".join(COMPASS[letter] for letter in match[0].rstrip(".")).capitalize(),
    ),
    rule(r"(?<=[A-Z][a-z]+, )[A-Z]{2}\b(?:(?= [0-9]{5})|(?<!OK|HI|ID|OR|IN|ME|OH|MD|PA|MA|MS|LA))", _state),
    rule(r"WW(II?)\b", lambda match: f"World War {number(str(len(match[1])))}"),
    rule(r"(?<=[0-9] )AD\b|AD(?= [0-9])", "A-D"),
    rule(rf"([A-Z](?:\.[A-Z])+)\b{STOP}", lambda match: match[1].replace(".", "-")),  # U.S.
]
ROMAN_NUMERALS = [
    rule(  # Henry VIII, but not John V. Smith, nor "the Mary I knew"
        rf"(?<=\b(?:{RULERS}|(?:King|Queen|Pope|Emperor|Tsar) [A-Z]\w+|[A-Z]\w+ [A-Z]\w+(?= III)) )"
        rf"(?<!(?i:{NUMBERED}) )(?![LCDM]|[IVX]\. (?!{OPENERS})[A-Z]|I (?!{AFTER_A_RULER})[a-z])"
        rf"(?:{ROMAN}|[IVX]+(?={APOSTROPHE}s))",
        lambda match: f"the {ordinal(_roman(match[0]))}",
    ),
    # Chapter IV, but not "the book I read"
    rule(rf"(?<=\b(?i:{NUMBERED})s? )(?![LCDM]\b|I(?<!\b[A-Z]\w+ I)\b |MIX|DIV|MD|DC|CD|CV){ROMAN}", _counted),
    rule(rf"(?=II\b|(?!XXX)[IVX]{{3}}|MC?M[LXVI]{{2}}){ROMAN}", _counted),  # which can be nothing else
    rule(rf"(?<=[^.!?\n] [A-Z]\w+ )(?=[IVX]{{2}}\b){ROMAN}", _counted),  # after a name
    rule(rf"(?<=^|\n)(?=[IVX]+\.? ?$|[IVX]{{2}}\. ){ROMAN}", _counted),  # a heading
]
SYMBOLS = [
    rule(r"#(?=[0-9])", "number"),
    rule(r"(?<=\b[A-G])#", "sharp"),
    rule(r"#(?=\p{L})", "hashtag"),
    rule(r"(?<=[0-9])~(?=[0-9])|(?<=[0-9]):(?=[0-9])|->|=>", "to"),
    rule(r"~(?= ?[0-9$£€])", "about"),
    rule(r"(?<=[0-9] ?)x(?= ?[0-9][0-9.]* ?=)|\*", "times"),
    rule(r"(?<=(?i:multiply|what is|what's|calculate)\b[^.!?]{0,60}[0-9] ?)[x\xd7](?= ?[0-9])", "times"),
    rule(r"(?<=[0-9](?: ?[a-z]{1,2})? ?)[x\xd7](?= ?[0-9])(?! ?[0-9.]+ ?=| ?10[\^⁰¹²³⁴-⁹⁻])", "by"),  # 12 x 15 ft
    rule(r"(?<=[0-9])x\b(?! ?[-+=])", "times"),  # 3x faster
    rule(r"(?<=[0-9] )/(?= [0-9])", "divided by"),
    rule(r"(?<=[0-9])/(?=[0-9])", "over"),
    rule(r"<=", SIGNS["≤"]),
    rule(r">=", SIGNS["≥"]),
    rule(r"!=", SIGNS["≠"]),
    rule(r"={2,3}", SIGNS["="]),
    rule(r"<(?= ?[0-9$£€]| \w\b)", "less than"),
    rule(r"(?<!\p{L})>(?= ?[0-9$£€]| \w\b)", "greater than"),
    rule(r"(?<= )>(?= )", ","),  # Settings > Privacy
    rule(r"_", " "),
    rule(rf"(?<!\b[A-Z]+(?=&[A-Z]))[{''.join(SIGNS)}]", lambda match: SIGNS[match[0]]),  # the voices know AT&T
]
RULES = [*ABBREVIATIONS, *ROMAN_NUMERALS, *SYMBOLS]
