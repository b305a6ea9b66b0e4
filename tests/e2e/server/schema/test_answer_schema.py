"""`answer_schema` takes what Pydantic emits, and judges answers as Pydantic does."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, TypeAdapter, ValidationError

from tests.support.calling import final
from tests.support.services import block


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, lt=10)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog"]
    weight: float = Field(gt=0, multiple_of=0.5)


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class Owner(BaseModel):
    """Someone with pets."""

    name: str = Field(min_length=2, pattern=r"^\p{Lu}", examples=["Zoë"])
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    colour: Colour | None = None
    size: Literal[1, "two", None] = None
    place: tuple[int, str] = (0, "")
    tags: set[str] = set()
    counts: dict[Colour, int] = {}
    price: decimal.Decimal = Field(decimal.Decimal(0), max_digits=5, decimal_places=2)
    born: datetime.date | None = Field(None, deprecated=True)
    key: uuid.UUID | None = None
    site: HttpUrl | None = None
    blob: bytes = b""
    extra: Any = None


OWNER = {"name": "Éva", "pets": [{"kind": "dog", "weight": 2.5}, {"kind": "cat", "lives": 9}]}
OWNER |= {"colour": "red", "size": "two", "place": [1, "a"], "counts": {"blue": 1}, "price": "1.50"}
FAULTS = [
    {"name": "éva"},
    {"pets": [{"kind": "cat", "lives": 10}]},
    {"pets": [{"kind": "dog", "weight": 2.2}]},
    {"pets": [{"kind": "dog", "weight": 2, "lives": 1}]},
    {"pets": [{"kind": "fish"}]},
    {"colour": "green"},
    {"size": 2},
    {"place": [1]},
    {"counts": {"green": 1}},
    {"price": []},
]
CASES = [
    (Owner, [OWNER | fault for fault in FAULTS], OWNER),
    (Tree, [{"value": 1, "children": [{}]}], {"value": 1, "children": [{"value": 2}]}),
    (list[Colour] | None, [["green"], "red"], None),
]


@pytest.mark.parametrize("style", ["code", "tool_calling"])
def test_answers_are_judged_as_pydantic_judges_them(server, model, style):
    reply = final if style == "tool_calling" else lambda value: block(f"final_answer({value!r})")
    for kind, wrong, right in CASES:
        adapter = TypeAdapter(kind)
        adapter.validate_json(json.dumps(right))
        for value in wrong:
            with pytest.raises(ValidationError):
                adapter.validate_json(json.dumps(value))
        schema = adapter.json_schema()
        task = model.task(*map(reply, [*wrong, right]))
        run = server.run(task=task, agent={"style": style, "answer_schema": schema})

        assert (run["status"], run["answer"]) == ("succeeded", right)
        assert run["step_count"] == len(wrong) + 1
        if style == "tool_calling":
            offered = model.requests[-1].json["tools"][-1]["function"]["parameters"]
            if kind is Owner:  # Providers refuse an array without `items`.
                schema["properties"]["place"]["items"] = {}
            assert offered["properties"]["answer"] | {"$defs": offered["$defs"]} == schema
