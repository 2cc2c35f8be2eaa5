"""The query parameters and the responses of each route. They define both the validation and the OpenAPI document."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_ID_LENGTH = 1000
MAX_TOP_N = 1000

Text = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
User = Annotated[Text, Field(description="A user id. An unknown user has no history.")]
RuleUser = Annotated[Text | None, Field(description="The user whose rules apply.")]
TitleId = Annotated[Text, Field(description="The id of an item or a segment.")]
Kind = Annotated[Literal["item", "segment"] | None, Field(description="The kind of `id`, where ids overlap.")]
TopN = Annotated[int, Field(ge=1, le=MAX_TOP_N, description="The maximum number of rows.")]
ItemIds = Annotated[tuple[Text, ...], Field(max_length=200, description="Item ids, oldest first.")]
Within = Annotated[
    tuple[Text, ...], Field(max_length=50, description="Only titles in any of these segments.")
]
Exclude = Annotated[tuple[Text, ...], Field(max_length=1000, description="The ids of titles to leave out.")]
UserAttributes = Annotated[
    tuple[Text, ...],
    Field(max_length=50, description="For rules, NAME=VALUE for columns of the users table."),
]


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @field_validator("user_attributes", check_fields=False)
    @classmethod
    def _check_attributes(cls, assignments: tuple[str, ...]) -> tuple[str, ...]:
        parts = [assignment.partition("=") for assignment in assignments]
        if not all(name and separator for name, separator, _ in parts):
            raise ValueError("expected NAME=VALUE, as in user_attributes=max_age=7")
        if len({name.lower() for name, _, _ in parts}) < len(parts):
            raise ValueError("expected each name once")
        return assignments


class RecommendQuery(Query):
    """A user's list, from their published history followed by the items of `recent`."""

    user: User
    top_n: TopN = 10
    within: Within = ()
    exclude: Exclude = ()
    recent: ItemIds = ()
    user_attributes: UserAttributes = ()


class RecommendForQuery(Query):
    """A list for the history `item_ids`, from the live model."""

    item_ids: ItemIds = ()
    top_n: TopN = 10
    within: Within = ()
    exclude: Exclude = ()
    user_id: RuleUser = None
    user_attributes: UserAttributes = ()


class SimilarToQuery(Query):
    """The titles nearest to an item or a segment."""

    id: TitleId
    top_n: TopN = 10
    kind: Kind = None
    target: Annotated[Text | None, Field(description="Return the titles of this target.")] = None
    within: Within = ()
    exclude: Exclude = ()
    user_id: RuleUser = None
    user_attributes: UserAttributes = ()


class BecauseQuery(Query):
    """The titles of a user's history, with their contributions to the score of the title `id`."""

    user: User
    id: TitleId
    kind: Kind = None
    recent: ItemIds = ()


class NextItemsQuery(Query):
    """The items to play or buy within the segment `id`."""

    user: User
    id: TitleId
    top_n: TopN | None = None
    kind: Kind = None
    scored_by: Annotated[Text | None, Field(description="The recommender that ranks unordered items.")] = None
    recent: ItemIds = ()
    user_attributes: UserAttributes = ()


class ContinueWatchingQuery(Query):
    """The titles that a user has started, each with the item to play."""

    user: User
    top_n: TopN = 10
    recent: ItemIds = ()
    user_attributes: UserAttributes = ()


class HomePageQuery(Query):
    """Rows of this recommender's titles, with no title twice."""

    row_recommender: Annotated[Text, Field(description="The recommender that selects the segments.")]
    user: User
    rows: Annotated[int, Field(ge=0, le=20, description="The number of segment rows.")] = 3
    top_n: Annotated[int, Field(ge=1, le=100, description="The maximum number of titles in a row.")] = 5
    because_rows: Annotated[int, Field(ge=0, le=20, description="The number of rows of similar titles.")] = 0
    continue_watching: Annotated[bool, Field(description="Whether the first row has started titles.")] = False
    recent: ItemIds = ()
    user_attributes: UserAttributes = ()


class AudienceQuery(Query):
    """The users who are most likely to buy an item or a segment next."""

    id: TitleId
    top_n: Annotated[int, Field(ge=1, le=10_000, description="The maximum number of users.")] = 500
    kind: Kind = None


class TitleRow(BaseModel):
    rank: int
    kind: Literal["item", "segment"]
    id: str
    label: str


class ScoredRow(TitleRow):
    score: float | None
    source: str


class RecommendRow(ScoredRow):
    user_id: str


class BecauseRow(TitleRow):
    rating: float
    contribution: float
    source: str


class ContinueWatchingRow(TitleRow):
    item_id: str
    portion: float
    reason: str


class HomePageRow(ScoredRow):
    row: int
    row_id: str | None
    row_label: str
    row_kind: str
    item_id: str | None
    portion: float | None


class AudienceRow(BaseModel):
    rank: int
    user_id: str
    score: float


class RecommenderRow(BaseModel):
    recommender: str
    target: str
    model: str


class Rows[R: BaseModel](BaseModel):
    published_at: Annotated[datetime, Field(description="When the copy that gave these rows was published.")]
    rows: list[R]


class Health(BaseModel):
    status: Annotated[
        Literal["ok", "outdated"], Field(description="`outdated` if the latest copy failed to load.")
    ]
    published_at: datetime


class Error(BaseModel):
    error: str
    parameter: str | None = None
