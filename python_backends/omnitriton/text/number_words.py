"""Numbers and units as words, by wetext. Its grammars are files in its package, so it downloads nothing.

It gets one number at a time. On whole sentences it takes 0.1 ms a character, and fails on a "#" or a "+".
"""

import re
from functools import lru_cache

from omnitriton.protocol.lazy import lazy

normalize = lazy("wetext.utils:normalize")

LONGEST = 15  # digits that are still one number
SYMBOLS = (  # of the units that wetext names rightly
    "km/h kg mg km cm mm nm mi ft lb lbs oz ml mph Hz MHz GHz KB MB GB TB Mbps ms min kW °C °F ° % m² km² m³ rpm"
)
UNITS = {  # it lacks these, or takes them for others
    **{"m": "meter", "g": "gram", "L": "liter", "l": "liter", "yd": "yard", "gal": "gallon", "in.": "inch"},
    **{"µg": "microgram", "μg": "microgram", "mcg": "microgram", "µm": "micrometer", "μm": "micrometer"},
    **{"h": "hour", "hr": "hour", "hrs": "hour", "mins": "minute", "s": "second", "sec": "second", "secs": "second"},
    **{
        "ns": "nanosecond",
        "yr": "year",
        "yrs": "year",
        "mo": "month",
        "wk": "week",
        "ha": "hectare",
        "dL": "deciliter",
    },
    **{"V": "volt", "kV": "kilovolt", "W": "watt", "MW": "megawatt", "GW": "gigawatt", "kWh": "kilowatt hour"},
    **{
        "Wh": "watt hour",
        "MWh": "megawatt hour",
        "mA": "milliamp",
        "mAh": "milliamp hour",
        "Ω": "ohm",
        "hp": "horsepower",
    },
    **{"tsp": "teaspoon", "tbsp": "tablespoon", "Tbsp": "tablespoon", "fl oz": "fluid ounce", "qt": "quart"},
    **{"cal": "calorie", "kcal": "kilocalorie", "kJ": "kilojoule", "dB": "decibel", "px": "pixel", "MP": "megapixel"},
    **{"sq ft": "square foot", "sq. ft": "square foot", "ft²": "square foot", "cm²": "square centimeter"},
    **{"sq mi": "square mile", "sq m": "square meter", "sq km": "square kilometer", "cm³": "cubic centimeter"},
    **{"kph": "kilometer per hour", "mpg": "mile per gallon", "fps": "frame per second", "bpm": "beat per minute"},
    **{"Gbps": "gigabit per second", "kbps": "kilobit per second", "kB": "kilobyte", "PB": "petabyte"},
    **{"MiB": "mebibyte", "GiB": "gibibyte", "kPa": "kilopascal", "hPa": "hectopascal", "ppm": "part per million"},
    **{"mmHg": "millimeter of mercury", "mmol": "millimole", "Nm": "newton meter", "¢": "cent"},
    **{"mL": "milliliter", "kHz": "kilohertz", "bps": "basis point"},
    **{"℃": "degree Celsius", "℉": "degree Fahrenheit", "° C": "degree Celsius", "° F": "degree Fahrenheit"},
}
PLURALS = {
    "kilohertz": "kilohertz",
    "foot": "feet",
    "inch": "inches",
    "horsepower": "horsepower",
    "yen": "yen",
    "won": "won",
    "penny": "pence",
}
HEAD = re.compile(r"\w+(?= (?:per|of|Celsius|Fahrenheit)\b|$)")  # the word of a name that takes the plural


@lru_cache(4096)
def read(text: str, language: str = "en") -> str:
    """What wetext has no reading for stays as it is."""
    try:
        return normalize(text, lang=language)
    except (AssertionError, RuntimeError):
        return text


def digits(text: str) -> str:
    return " ".join(read(digit) for digit in text if digit.isdigit())


def number(text: str) -> str:
    """A quantity, with or without commas and decimals. wetext would take 1234 for a year."""
    whole, _, decimals = text.replace(",", "").partition(".")
    if len(whole) > LONGEST or re.match(r"0\d", whole):
        words = digits(whole)
    else:
        words = whole and re.sub("^thousand", "one thousand", read(f"{int(whole):,}"))
    return f"{words} point {digits(decimals)}".lstrip() if decimals else words


def ordinal(value: int) -> str:
    last = value % 100
    if not last:
        return f"{number(str(value))}th"
    suffix = "th" if last in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(last % 10, "th")
    words = read(f"{last}{suffix}")
    return f"{number(str(value - last))} and {words}" if value > last else words


def in_pairs(text: str) -> str:
    """As years, times, rooms and house numbers are said: "nineteen oh five", "two twenty one"."""
    if len(text) not in (3, 4) or re.fullmatch(r"\d00\d", text):
        return number(text)
    high = number(text[:-2])
    if text.endswith("00"):
        return f"{high} hundred"
    return f"{high} oh {digits(text[-1])}" if text[-2] == "0" else f"{high} {number(text[-2:])}"


def unit(symbol: str, many: bool) -> str:
    if symbol not in UNITS:
        return read(f"{1 + many} {symbol}").partition(" ")[2]
    return plural(UNITS[symbol]) if many else UNITS[symbol]


def plural(name: str) -> str:
    return HEAD.sub(lambda word: PLURALS.get(word[0]) or f"{re.sub('y$', 'ie', word[0])}s", name, count=1)
