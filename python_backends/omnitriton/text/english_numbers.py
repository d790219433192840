"""What kind of number an English text means: a sum, a date, a time, a telephone number, a measure or a count.

These rules find each one, and mend what wetext gets wrong in it: it reads $19.99 as a decimal, the 1990s as seconds,
2 m as minutes and 1914-1918 as two counts. The words for the numbers themselves are wetext's.
"""

import calendar
import unicodedata
from functools import partial

import regex
from regex import Match

from omnitriton.text.number_words import SYMBOLS, UNITS, digits, in_pairs, number, ordinal, plural, read, unit
from omnitriton.text.rewriter import Rule, rule

MONTHS = ["January", "February", "March", "April", "May", "June", "July", "August", "September", "October"]
MONTHS += ["November", "December"]
MONTH = rf"(?:{'|'.join(MONTHS)}|(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?)(?!\w)"
DAY = r"(?:3[01]|[12][0-9]|0?[1-9])"
YEAR = r"(?:1[0-9]{3}|20[0-9]{2})"
NUMBER = r"(?:(?:[0-9]{1,3}(?:,[0-9]{2,3})*,[0-9]{3}(?![0-9])|[0-9]++)(?:\.[0-9]++)?+|(?<![\w.])\.[0-9]++)"
HOUR = r"(?P<hour>2[0-4]|[01]?[0-9])"
NTH = "(?:st|nd|rd|th)"
APOSTROPHE = r"['\u2019\u2032]"
INCHES = r"[\"\u201d\u2033]"
WHOLE = r"(?![0-9]|[.,:][0-9])"  # follows a number that does not go on
DASH = r"[-\u2010-\u2013\u2212]"
FULL_STOP = r"(?:\.(?= [\p{Ll}0-9(]|[,;:]))?"  # an abbreviation's, where it does not also end the sentence
UNIT = "|".join(map(regex.escape, sorted([*SYMBOLS.split(), *UNITS], key=len, reverse=True)))
ANY_UNIT = rf"(?: ?(?P<unit>{UNIT})(?!\w){FULL_STOP})?"
PER = rf"(?: ?/ ?(?P<per>{UNIT}|[a-z]{{3,12}})(?P<squared>²)?(?!\w))?"
MERIDIEM = r" ?(?P<half>[AaPp])(?:[Mm]\b|\.[Mm]\b(?:\.(?! ?$| (?![A-Z]{2}|[A-Z]\w+day|Eastern|Pacific)[A-Z]))?)"
STREETS = "St|Street|Ave|Avenue|Rd|Road|Blvd|Boulevard|Dr|Drive|Ln|Lane|Way|Ct|Court|Pl|Place|Pkwy|Parkway|Terrace"
STREET = rf" (?:[A-Z0-9][\w.]* ){{1,3}}(?:{STREETS})\b"  # after a house's number
CODE_NAME = (  # before what is read digit by digit
    r"(?i:(?:code|pin|zip|otp|passcode|password|account|order|ticket|invoice|serial|tracking|confirmation|reference|id|"
    r"isbn|phone|extension)(?: (?:is|was|number|no\.|code))*:?|number is|"
    r"call|dial|text(?: \w+ to)?|ext\.?|ending(?: in)?)"
)
PLACE_NAME = (
    r"(?i:room|flight|suite|ste\.|apt\.?|apartment|route|highway|hwy\.?|gate|bus|boeing|error|http|rtx|port|form)"
)
CURRENCIES = {  # the unit, and its hundredth
    **dict.fromkeys(("$", "USD"), ("dollar", "cent")),
    **dict.fromkeys(("£", "GBP"), ("pound", "penny")),
    **dict.fromkeys(("€", "EUR"), ("euro", "cent")),
    **dict.fromkeys(("¥", "JPY"), ("yen", "")),
    **dict.fromkeys(("₹", "INR", "Rs."), ("rupee", "")),
    **dict.fromkeys(("C$", "CA$", "CAD"), ("Canadian dollar", "cent")),
    **dict.fromkeys(("A$", "AU$", "AUD"), ("Australian dollar", "cent")),
    **{"US$": ("US dollar", "cent"), "CHF": ("Swiss franc", ""), "₩": ("won", ""), "₽": ("ruble", "")},
}
CURRENCY = "|".join(map(regex.escape, CURRENCIES))
SCALES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion", "t": "trillion"}
SCALE = r"(?:(?P<scale>(?i:[kmbt]|[mb]n))\b|[ -](?P<scale>thousand|[mb]illion|trillion|bn)\b)?"
SUM = rf"(?P<amount>{NUMBER})(?:(?:{DASH}| {DASH} (?={CURRENCY}))(?:{CURRENCY})?(?P<upper>{NUMBER})(?![%/]))?{SCALE}"
CONTINENTAL = r"(?P<whole>[0-9]{1,3}(?:\.[0-9]{3})*),(?P<cents>[0-9]{2})(?![0-9,])"
AFTER_ARTICLE = regex.compile(
    r"(?r)\b(?:[Aa]n?|[Tt]h(?:e|is)|[Mm]y|[Yy]our|[Oo]ur|[Ii]ts) (?:(?:new|small|large|flat|single|huge) )?"
)
BEFORE_NOUN = regex.compile(r"[ -](?!(?:an?|per|and|or|to|in|on|of|for|at|is|was|I|you|we|that|from|back)\b)\w")
LOWER_BOUND = rf"[0-9](?: ?[AaPp]\.?[Mm]\.?| ?(?:{UNIT})|[kKM]|{NTH})?"
VULGAR = "¼-¾⅐-⅞"
SUPERSCRIPTS = "⁰¹²³⁴-⁹"
# The digit of a phoneme such as [AH0] is its stress.
TRIGGER = (
    rf"[0-9](?!(?<=\[[A-Z]{{2}}[0-2])\])|[$£€¥₹₩₽{VULGAR}{SUPERSCRIPTS}⁻₀-₉]|[(.'\u2019](?=[0-9])|{DASH}(?=[ 0-9$£€.])"
)
WORD_TRIGGER = rf"(?:{CURRENCY})"


def _describes(match: Match) -> bool:
    """As in "a $5 bill" and "a 10 km race", where the unit has no plural."""
    return bool(AFTER_ARTICLE.match(match.string, 0, match.start()) and BEFORE_NOUN.match(match.string, match.end()))


def _per(match: Match) -> str:
    if not (name := match["per"]):
        return ""
    name = unit(name, many=False) if regex.fullmatch(UNIT, name) else name
    return f" per {name}" + " squared" * bool(match["squared"])


def _money(match: Match) -> str:
    name, hundredth = CURRENCIES[match["currency"]]
    amount = match["amount"].removesuffix(".00")
    whole, _, cents = amount.partition(".")
    names = name if _describes(match) or amount == "1" else plural(name)
    if match["scale"] or match["upper"]:
        scale = SCALES.get((match["scale"] or "").lower(), match["scale"])
        words = [number(amount), match["upper"] and f"to {number(match['upper'])}", scale]
        return " ".join([*filter(None, words), name if _describes(match) else plural(name)]) + _per(match)
    if len(cents) != 2 or not hundredth:
        return f"{number(amount)} {names}{_per(match)}"
    change = number(cents.lstrip("0"))
    coins = hundredth if cents == "01" or _describes(match) else plural(hundredth)
    if not whole.strip("0"):
        return f"{change} {coins}{_per(match)}"
    sum_of_units = f"{number(whole)} {name if whole == '1' else names}"
    if cents[0] == "0" or len(whole) > 2 or match["per"] or BEFORE_NOUN.match(match.string, match.end()):
        return f"{sum_of_units} and {change} {coins}{_per(match)}"
    return f"{sum_of_units} {change}"


def _continental(match: Match) -> str:
    change = match["cents"].lstrip("0")
    return f"{number(match['whole'].replace('.', ''))} euros {change and number(change)}".rstrip()


def _measure(match: Match) -> str:
    many = match["amount"] != "1" and not _describes(match) and match["gap"] != "-"
    return f"{number(match['amount'])} {unit(match['unit'], many)}{_per(match)}"


def _fraction(match: Match) -> str | None:
    top, bottom = unicodedata.normalize("NFKC", match["part"]).replace("\u2044", "/").split("/")
    if not 0 < int(top) < int(bottom):
        return None
    words = read(f"{top}/{bottom}")
    if match["whole"]:
        words = f"{number(match['whole'])} and {regex.sub('^one (?=half|quarter|third)', 'a ', words)}"
    if not match["unit"]:
        return words
    name = unit(match["unit"], many=bool(match["whole"]))
    if match["whole"]:
        return f"{words} {name}"
    article = "an" if name[0] in "aeio" or name == "hour" else "a"
    return f"half {article} {name}" if words == "one half" else f"{words} of {article} {name}"


def _telephone(match: Match) -> str:
    groups = ["eight hundred" if group == "800" else digits(group) for group in regex.findall("[0-9]+", match[0])]
    return "plus " * match[0].startswith("+") + ", ".join(groups)


def _date(year: str | None, month: int, day: int, day_first: bool) -> str | None:
    if not (1 <= month <= 12 and 1 <= day <= calendar.monthrange(2000, month)[1]):
        return None
    words = f"the {ordinal(day)} of {MONTHS[month - 1]}" if day_first else f"{MONTHS[month - 1]} {ordinal(day)}"
    return f"{words}, {in_pairs(year if len(year) == 4 else year.lstrip('0') or '2000')}" if year else words


def _written_date(match: Match, day_first: bool) -> str | None:
    """Where either number could be the month, the voice's country decides."""
    first = int(match["first"])
    second = int(match["second"])
    if first > 12 or (second <= 12 and (day_first or "." in match[0])):
        return _date(match["year"], second, first, day_first=True)
    return _date(match["year"], first, second, day_first=False)


def _day_before_month(match: Match) -> str:
    days = " to the ".join(ordinal(int(day)) for day in match.captures("day"))
    return f"{'' if match['the'] else 'the '}{days} of"


def _time(match: Match) -> str:
    hour = str(int(match["hour"]))
    minutes = match["minutes"] or "00"
    if minutes != "00":
        words = in_pairs(hour + minutes)
    elif match["half"]:
        words = number(hour)
    else:
        words = "midnight" if hour in ("0", "24") else f"{number(hour)} " + ("hundred" if int(hour) > 12 else "o'clock")
    return f"{words} {match['half'].upper()}M" if match["half"] else words


def _hours_and_minutes(match: Match) -> str:
    hours, minutes = (str(int(part)) for part in match.groups())
    return f"{number(hours)} {unit('h', hours != '1')} {number(minutes)} {unit('min', minutes != '1')}"


def _year_range(match: Match) -> str:
    return f"{in_pairs(match[1])} to {in_pairs(match[2])}"


def _dotted(match: Match) -> str:
    parts = match[0].split(".")
    return " dot ".join(map(digits, parts)) if len(parts) == 4 else " point ".join(map(number, parts))


def _power(exponent: str) -> str:
    exponent = unicodedata.normalize("NFKC", exponent)
    sign = "" if exponent[0].isdigit() else "minus "
    words = f"to the power of {sign}{number(regex.sub('[^0-9]', '', exponent))}"
    return {"2": "squared", "3": "cubed"}.get(exponent, words)


def _iso_date(match: Match, day_first: bool) -> str | None:
    date = _date(match["year"], int(match["month"]), int(match["day"]), day_first)
    return f"{date} at" if date and match["time"] else date


def _height(match: Match) -> str:
    feet, inches = match.groups()
    return f"{number(feet)} {unit('ft', feet != '1')} {number(inches)} {unit('in.', inches != '1')}"


def _side_by_side(match: Match) -> str:
    return " ".join(map(number, match.groups()))


def _in_pairs(match: Match) -> str:
    return in_pairs(match[0])


def _digits(match: Match) -> str:
    return digits(match[0])


MONEY = [
    rule(rf"(?P<currency>€) ?{CONTINENTAL}|{CONTINENTAL} ?(?P<currency>€)", _continental),  # 1.234,56 €
    rule(rf"(?P<currency>{CURRENCY}) ?{SUM}(?: (?:dollars|USD)\b)?{PER}", _money),  # $19.99, $5-10, $2M, $9/month
    rule(rf"{SUM} ?(?P<currency>{CURRENCY})(?!\w){PER}", _money),  # 20€, 5 USD
]
CODES = [
    rule(r"[1-9][0-9]{0,2}(?: [0-9]{3})* 000(?![0-9])", lambda match: number(match[0].replace(" ", ""))),  # no code
    rule(r"[0-9](?:-[0-9]){2,}(?![0-9])", _digits),  # 4-4-2
    rule(r"\+[0-9]{1,3}(?:[ .-]?\(?[0-9]{1,5}\)?){1,5}[0-9](?<=(?:[0-9][ .()-]{0,2}){8})", _telephone),
    rule(r"(?:1[ .-])?(?:\([0-9]{3}\) ?|[0-9]{3}[ .-])[0-9]{3}[ .-][0-9]{4}(?![0-9])", _telephone),  # America's
    rule(r"\(?0[0-9]{2,4}\)?(?:[ -][0-9]{3,6}){1,3}", _telephone),  # with a trunk code
    rule(r"(?![0-9]{2}[05]-[0-9]{3}0)(?:[0-9]{3}|[0-9]{5})-[0-9]{4}(?![0-9])", _telephone),  # 555-0132, not 500-1000
    rule(r"[0-9]{4}(?: [0-9]{4}){3}|[0-9]{3,}(?:-[0-9]+){2,}", _telephone),  # a card, an ISBN
    rule(rf"(?<=\b{CODE_NAME} #?)(?![0-9]+00 [a-z]+s\b)[0-9]{{3,}}{WHOLE}|911\b", _digits),  # PIN 4821
    rule(rf"(?<=, [A-Z]{{2}} |[A-Z]-?)[0-9]{{5,}}{WHOLE}|(?<=#)[0-9]{{4,}}", _digits),  # IL 62704, XK48213, #5821
]
TIMES = [
    rule(r"([0-9]{1,3})h ?([0-9]{1,2})m(?:in)?\b", _hours_and_minutes),
    rule(
        r"(?<![0-9]T|\bat )[0-9]{1,2}:[0-5][0-9]:[0-5][0-9](?![0-9])(?! ?[AaPp]\.?[Mm])", lambda match: read(match[0])
    ),  # a duration
    rule(rf"{HOUR}:(?P<minutes>[0-5][0-9])(?::[0-5][0-9])?(?![0-9])(?:{MERIDIEM})?", _time),
    rule(rf"{HOUR}(?:\.(?P<minutes>[0-5][0-9]))?{MERIDIEM}", _time),  # 9am, 9.30 p.m.
]
DAYS_AND_YEARS = [
    rule(  # March 14, June 12-15
        rf"(?<={MONTH} (?:{DAY}{NTH}? ?(?:{DASH}|to|and|through) ?)?)({DAY}){NTH}?{WHOLE}(?![\w%])",
        lambda match: ordinal(int(match[1])),
    ),
    rule(rf"(?<=(?P<the>\b[Tt]he )?)(?P<day>{DAY})(?:{DASH}(?P<day>{DAY}))?{NTH}?(?= {MONTH})", _day_before_month),
    rule(  # the '80s and the 1990s, but not "after 30s"
        rf"(?<!\b(?:in|for|after|every|took|of|to) (?=[0-9]{{2}}s)){APOSTROPHE}?((?:[12][0-9])?[0-9]0){APOSTROPHE}?s\b",
        lambda match: plural(in_pairs(match[1])),
    ),
    rule(rf"({YEAR})(?: ?{DASH} ?|/)({YEAR}|[0-9]{{2}}){WHOLE}(?<!000)(?! ?(?:{UNIT})\b)", _year_range),
    rule(rf"(?<=\b(?:[Ii]n|of) ){APOSTROPHE}(?=[0-9]{{2}}\b)", ""),  # the class of '09
]
FORMS = [
    rule(rf"([0-9]{{1,12}}(?:,[0-9]{{3}})?)(?i:{NTH})\b", lambda match: ordinal(int(match[1].replace(",", "")))),
    rule(  # 5'11"
        rf"([0-9]){APOSTROPHE} ?([0-9]{{1,2}})(?:{INCHES}|'')?",
        lambda match: f"{number(match[1])} foot {number(match[2])}",
    ),
    rule(  # a 27" monitor, outside any quotation
        rf"(?<![\"\u201c][^\"\u201d]*)(?<=\b(?:an?|the|is|x|by) )({NUMBER}){INCHES}(?= \w)",
        lambda match: f"{number(match[1])} inch",
    ),
    rule(r"[0-9]+(?:\.[0-9]+){2,}", _dotted),  # a version, an IP address
    rule(rf"([0-9]) ?ft\.? ?([0-9]{{1,2}}) ?in\b{FULL_STOP}", _height),
    rule(r"(?|(24)/(7)|(50)[-/](50)|(20)/(20)|(9)/(11))(?![0-9])", _side_by_side),
    rule(rf"(?<=\b(?:improved to|record of) )([0-9]+){DASH}([0-9]+){WHOLE}", _side_by_side),  # wins and losses
    rule(r"(?<=\b(?:batting|batted|hitting|hit) )\.([0-9]{3})\b", lambda match: in_pairs(match[1])),
    rule(rf"(?:(?P<whole>[0-9]+) ?)?(?P<part>[{VULGAR}]){ANY_UNIT}", _fraction),
    rule(  # 3/4, 1 1/2 tsp, but not a rating
        r"(?<![0-9]/|(?i:rated?|scored?|rating).{0,20})(?:(?P<whole>[0-9]+)[ -])?"
        rf"(?P<part>[0-9]{{1,2}}[/\u2044](?:[2-9]|12|16|32|64))(?![0-9/])(?<!4/5){ANY_UNIT}",
        _fraction,
    ),
    rule(rf"({NUMBER})/(5|10|20|50|100){WHOLE}(?!/)", lambda match: f"{number(match[1])} out of {number(match[2])}"),
    rule(rf"({NUMBER})[eE]({DASH}?[0-9]{{1,3}})\b", lambda match: f"{number(match[1])} times ten {_power(match[2])}"),
    rule(rf"\^({DASH}?[0-9]+)", lambda match: _power(match[1])),
    rule(rf"(?<=[0-9)]|\b\w\w?)⁻?[{SUPERSCRIPTS}]+", lambda match: _power(match[0])),
    rule(rf"[{SUPERSCRIPTS}]+", ""),  # after a word, it is a note's number
    rule(r"[₀-₉]+", lambda match: number(unicodedata.normalize("NFKC", match[0]))),
    rule(  # 10k and 1.2M, but not a 4K screen, a 401k or a 5K run
        rf"(?<!\p{{L}})({NUMBER})(k|(?<![48])K|M|(?<=\.[0-9]+)B|bn)\b(?<!401k|\b(?:a|the) (?:5|10)[kK])",
        lambda match: f"{number(match[1])} {SCALES[match[2].lower()]}",
    ),
    rule(  # 60 km/h
        rf"(?<!\p{{L}})(?P<amount>{NUMBER})(?P<gap>[ -]?)(?P<unit>{UNIT})(?![\w'\u2019&]|-[A-Z0-9])"
        rf"(?<! in\.(?! [a-z]|$))(?!\.?{STREET}){FULL_STOP}{PER}",
        _measure,
    ),
]
NAMES = [  # numbers that are said in pairs
    rule(rf"(?<=\b{PLACE_NAME} #?|\b[A-Z]{{1,2}}-?)[0-9]{{3,4}}{WHOLE}", _in_pairs),  # room 204, UA328
    rule(rf"[0-9]{{3,4}}(?=[A-Z]?{STREET}|p\b| error| (?:BCE?|AD|CE)\b)|401(?=\(?k)", _in_pairs),
    rule(r"[0-9]{3}(?=[A-E]\b)|10(?:40|9[89])(?=-[A-Z]| (?:tax )?forms?\b)", _in_pairs),  # 221B, a 1099 form
    rule(rf"[0-9]{{3,4}}(?= ?[x\xd7] ?[0-9]{{3}})|(?<=[0-9]{{3}} ?[x\xd7] ?)[0-9]{{3,4}}{WHOLE}", _in_pairs),
    rule(rf"(?<=\b(?i:in|since|the|year|of|a) |{MONTH} (?:\w+,? )?){YEAR}{WHOLE}", _in_pairs),
    rule(
        rf"(?!1[1-3]){YEAR}{WHOLE}(?! (?:people|men|feet|(?!(?:was|is|has|as)\b)[a-z]+s)\b)", _in_pairs
    ),  # unless it counts
]
DASHES = [
    rule(rf"(?<=[0-9] ?){DASH}(?= ?[0-9.]+ ?=)", "minus"),
    rule(
        rf"(?<={LOWER_BOUND})(?<!\b[a-z][0-9]+){DASH}(?=[0-9$£€])|(?<={LOWER_BOUND} )(?<![$£€]\S+ ){DASH}(?= [0-9])",
        "to",
    ),
    rule(rf"(?<![^\s(\[=:,~]){DASH}(?=[$£€]?\.?[0-9])", "minus"),
]


def rules(day_first: bool) -> list[Rule]:
    """In the order in which they are tried."""
    written_date = partial(_written_date, day_first=day_first)
    dates = [
        rule(
            rf"(?P<year>{YEAR})([-/.])(?P<month>[0-9]{{2}})\2(?P<day>[0-9]{{2}}){WHOLE}(?P<time>T(?=[0-9]))?",
            partial(_iso_date, day_first=day_first),
        ),
        rule(rf"(?P<first>{DAY})/(?P<second>{DAY})/(?P<year>{YEAR}|[0-9]{{2}}){WHOLE}", written_date),
        rule(rf"(?P<first>{DAY})[-.](?P<second>{DAY})[-.](?P<year>{YEAR}){WHOLE}", written_date),
        rule(  # due 3/14
            r"(?<=\b(?i:on|by|until|due|from|\w+day,?) )(?!1/[234]\b|2/3\b|3/4\b|9/11\b)"
            rf"(?P<first>{DAY})/(?P<second>{DAY})(?P<year>){WHOLE}(?! of)",
            written_date,
        ),
    ]
    count = rule(NUMBER, lambda match: number(match[0]))
    return [*MONEY, *dates, *CODES, *TIMES, *DAYS_AND_YEARS, *FORMS, *NAMES, *DASHES, count]
