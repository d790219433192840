"""JSON schemas that between them use most keywords. Every value has a bound, so that random weights reach its end."""


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def between(low, high, **more):
    return {"type": "integer", "minimum": low, "maximum": high, **more}


def text(**more):
    return {"type": "string", **more}


WORD = text(maxLength=12)
FLAG = {"type": "boolean"}
SCHEMAS = {
    "person": record(name=WORD, age=between(0, 120)),
    "tags": {"type": "array", "items": WORD, "minItems": 2, "maxItems": 3},
    "colour": {"enum": ["red", "green", "bleu clair", None, 3]},
    "answer": FLAG,
    "score": between(-50, 50, multipleOf=5),
    "address": record(place=record(city=WORD, code=text(pattern="^[0-9]{5}$"))),
    "meeting": record(day=text(format="date"), room=between(1, 9)),
    "server": record(ip=text(format="ipv4"), up=FLAG),
    "pet": record(optional=("age", "tame"), kind={"enum": ["cat", "dog"]}, age=between(0, 30), tame=FLAG),
    "nickname": record(value={"anyOf": [WORD, {"type": "null"}]}),
    "point": {"type": "array", "prefixItems": [between(-9, 9), FLAG], "items": False, "minItems": 2},
    "route": {"$defs": {"stop": record(city=WORD)}} | record(a={"$ref": "#/$defs/stop"}, b={"$ref": "#/$defs/stop"}),
    "shape": {"oneOf": [record(kind={"const": "dot"}), record(kind={"const": "line"}, length=between(1, 99))]},
    "greeting": record(**{"größe": between(1, 3), 'say "hi"': {"const": "你好\n"}}),
    "grade": {"allOf": [between(0, 100), {"exclusiveMinimum": 90}]},
    "basket": {"type": "array", "items": record(fruit={"enum": ["fig", "pear"]}, n=between(1, 5)), "maxItems": 2},
    "password": text(minLength=6, maxLength=8),
    "grid": {"type": "array", "items": {"type": "array", "items": between(0, 1), "maxItems": 2}, "maxItems": 2},
    "reading": record(value={"type": ["integer", "boolean"], "minimum": 0, "maximum": 9}, unit={"const": "kg"}),
    "ticket": record(code=text(pattern="^[A-Z]{2}-[0-9]{3}$"), nothing=record()),
}
