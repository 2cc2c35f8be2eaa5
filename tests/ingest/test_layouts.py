"""Headers, rows that are no data, short rows and variants, in generated files with the shapes of public exports."""

import gzip

import pytest
from fixtures.items_files import list_rejected_rows, load_items, select_items

from hiersql import HiersqlError
from hiersql.ingest import read_table
from hiersql.ingest.layout import infer_layout
from hiersql.ingest.roles import Roles

costly = pytest.mark.costly
ITEM_ROLES = Roles(("item",), ("label",))
LOG_ROLES = Roles(("user", "item"), ("time", "event"))


def infer(text, roles=ITEM_ROLES, has_header=None):
    return infer_layout("file", [line.split(",") for line in text.split(" / ")], roles, has_header)


@pytest.mark.parametrize(
    ("text", "roles", "expected_skip_rows"),
    [
        ("code,type,title / s1,Movie,Paper Boats / s2,TV Show,Night Bus / s3,Movie,Salt Road", ITEM_ROLES, 1),
        ("slug,type,title / boats,Book,Paper Boats / bus,Game,Night Bus", ITEM_ROLES, 1),
        ("appid,kind / 10,Game / 20,Video / 30,Game", ITEM_ROLES, 1),
        ("isbn13,kind / 9780000000002,Book / 9780000000019,Book", ITEM_ROLES, 1),
        ("who,actor,what,object / a1,User,b1,Movie / a2,Guest,b2,Song", LOG_ROLES, 1),
        ("appid,name / 10,Kite, / 20,Drum,", ITEM_ROLES, 1),
        ("item_id,2023,2024 / 1,5,6 / 2,7,8", ITEM_ROLES, 1),
        ("Catalogue / code,type,title / s1,Movie,Boats / s2,Show,Bus", ITEM_ROLES, 2),
        ("Exported by,Ann / item_id,genre / 1,Drama / 2,Kids", ITEM_ROLES, 2),
        ("Exported by,Ann / user,item / a,x / b,y", LOG_ROLES, 2),
        ("s1,Movie,Paper Boats / s2,TV Show,Night Bus / s3,Movie,Salt Road", ITEM_ROLES, 0),
        ("boats,Movie,Paper Boats / bus,Movie,Night Bus", ITEM_ROLES, 0),
        ("1,Sky Rim,play / 2,Fall 4,buy", ITEM_ROLES, 0),
        ("a3f9,Kite / 77bc,Drum / e10d2,Ball", ITEM_ROLES, 0),
        ("s1,Movie / s2,Show / s3,Movie", Roles(), 0),
    ],
)
def test_infer_layout_takes_no_data_row_for_header(text, roles, expected_skip_rows):
    assert infer(text, roles).skip_rows == expected_skip_rows


@pytest.mark.parametrize(
    "text",
    [
        "appid / 10 / 20",
        "slug,kind / boats,Movie / bus,Show",
        "slug,title,2023,2024 / a,Kite,1,2",
        "s1,Book,Kite / s2,Toy,Drum",
    ],
)
def test_infer_layout_unclear_first_row_raises_with_its_fields(text):
    with pytest.raises(HiersqlError, match=text.split(" / ")[0].replace(",", ", ") + ".*header=True"):
        infer(text)


def test_load_unknown_id_name_raises_with_real_columns(tmp_path):
    content = "ref,type,title\ns1,Movie,Paper Boats\ns2,TV Show,Night Bus\ns3,Movie,Salt Road\n"
    with pytest.raises(HiersqlError, match=r"among ref, type, title.*columns={'item'"):
        load_items(tmp_path, content)
    warehouse, counts = load_items(tmp_path, content, columns={"item": "ref"})
    assert select_items(warehouse) == [("s1", "Paper Boats"), ("s2", "Night Bus"), ("s3", "Salt Road")]
    assert counts == {"rows": 3, "loaded": 3}


def test_load_counts_titles_rules_and_footers(tmp_path):
    content = (
        "Catalogue of March\n,\nA0,Early\nsku,title\n---,-----\nA1,Kite\nA2,Drum\n-,-\n=====\n"
        "Total,2\nExported by Ann,\nDate:,today\n"
    )
    warehouse, counts = load_items(tmp_path, content, skip_bad_rows=True)
    assert select_items(warehouse) == [("A1", "Kite"), ("A2", "Drum")]
    assert counts == {"rows": 11, "loaded": 2, "blank": 5, "rejected": 4}
    assert list_rejected_rows(warehouse) == [
        (3, "a row of data above the header"),
        (10, "a totals line"),
        (11, "a footer"),
        (12, "a footer"),
    ]


@costly
def test_load_ids_with_spaces_are_no_footers(tmp_path):
    assert load_items(tmp_path, "item,genre\nSalt Road,Drama\nUp,Kids\nNight Bus,\n")[1]["loaded"] == 3


@costly
def test_read_table_skips_rule_in_interactions(tmp_path):
    (tmp_path / "log.txt").write_text(" user | item \n------+------\n a    | -1\n ---- | ----\n _b   | 2\n")
    assert read_table(tmp_path / "log.txt").rows() == [("a", "-1"), ("_b", "2")]


def test_load_short_rows_are_padded(tmp_path):
    content = "ID,Name,Categories,Meta: a,Meta: b\n"
    content += '1,Tee,Clothing\n\n2,"Wool\nCap"\n3,Mug,Home,x\n,Jug\n5,Pan,Home,x,y\n'
    warehouse, counts = load_items(tmp_path, content, skip_bad_rows=True)
    assert select_items(warehouse, 'item_id, label, Categories, "Meta: b"') == [
        ("1", "Tee", "Clothing", None),
        ("2", "Wool\nCap", None, None),
        ("3", "Mug", "Home", None),
        ("5", "Pan", "Home", "y"),
    ]
    assert (counts["rows"], list_rejected_rows(warehouse)) == (5, [(7, "no item")])


@costly
@pytest.mark.parametrize(
    "content",
    [
        "id,title,overview,year\n1,Kite,Red,1999\n2,Drum,Loud\nand round,2001\n",
        "id,title,overview,year\n1,Kite,Red,1999\n2,Dr",
    ],
)
def test_load_split_or_truncated_row_is_not_padded(tmp_path, content):
    with pytest.raises(HiersqlError, match="line 3: too few fields"):
        load_items(tmp_path, content)


@costly
def test_load_rows_of_many_widths_are_not_one_column(tmp_path):
    content = "ref,name,a,b,c,d\n" + "".join(f"{width},Tee{',x' * width}\n" for width in range(5))
    with pytest.raises(HiersqlError, match="among ref, name, a"):
        load_items(tmp_path, content)


SHOP_EXPORT = """Handle,Title,Type,Option1 Value,Variant SKU,Variant Price,Compare At,Image Src
lamp,Desk Lamp,Home,red,L-R,10,12,1.jpg
lamp,,,blue,L-B,11,,
lamp,,,,,,,2.jpg
mug,Mug,Kitchen,white,M,3,,3.jpg
rug,Wool Rug,Floor,grey,R-G,50,,4.jpg
rug,,,green,R-N,55,60,
"""


def test_load_variants_inherit_product_columns(tmp_path):
    warehouse, counts = load_items(tmp_path, SHOP_EXPORT)
    assert select_items(warehouse, 'item_id, label, Type, "Variant Price", "Compare At"') == [
        ("L-B", "Desk Lamp", "Home", 11, None),
        ("L-R", "Desk Lamp", "Home", 10, 12),
        ("M", "Mug", "Kitchen", 3, None),
        ("R-G", "Wool Rug", "Floor", 50, None),
        ("R-N", "Wool Rug", "Floor", 55, 60),
    ]
    assert counts == {"rows": 6, "loaded": 5, "duplicate": 1}


@costly
def test_load_variants_by_product_key_gives_products(tmp_path):
    warehouse, counts = load_items(tmp_path, SHOP_EXPORT, columns={"item": "Handle"})
    assert select_items(warehouse) == [("lamp", "Desk Lamp"), ("mug", "Mug"), ("rug", "Wool Rug")]
    assert counts == {"rows": 6, "loaded": 3, "duplicate": 3}


@costly
def test_load_variant_without_id_is_bad_row(tmp_path):
    with pytest.raises(HiersqlError, match="line 8: no item"):
        load_items(tmp_path, SHOP_EXPORT + "rug,,,pink,,55,,\n")


@costly
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "ID,Type,SKU,Name,Categories,Parent\n1,variable,tee,Tee,Clothing,\n2,variation,tee-r,Tee - Red,,tee\n"
            "3,variable,,Pan,Home,\n4,variation,,Pan - Small,,id:3\n",
            [("Tee", "Clothing"), ("Tee - Red", "Clothing"), ("Pan", "Home"), ("Pan - Small", "Home")],
        ),
        (
            "id,title,categories,item_group_id\n1,,,g\n2,Tee,Clothing,g\n3,Pan,Home,h\n",
            [("Tee", "Clothing"), ("Tee", "Clothing"), ("Pan", "Home")],
        ),
        # A title that is merely missing is not filled.
        ("id,title,categories\n1,Tee,Clothing\n2,,Clothing\n", [("Tee", "Clothing"), (None, "Clothing")]),
        ("categories,id,title\nA,1,Tee\nA,2,Cap\nA,3,\n", [("Tee", "A"), ("Cap", "A"), (None, "A")]),
    ],
)
def test_load_links_variants_only_by_product_key(tmp_path, content, expected):
    assert select_items(load_items(tmp_path, content)[0], "label, categories") == expected


@costly
@pytest.mark.parametrize("template", ["{}\n{}\n", "[{}, {}]"])
def test_load_python_literals_match_json(tmp_path, template):
    content = template.format(
        {"asin": "X1", "title": "Ann's Kite", "categories": [["Toys", "Kites"]], "new": True},
        {"asin": "X2", "title": "Drüm", "price": None},
    )
    warehouse, _ = load_items(tmp_path, gzip.compress(content.encode()), "meta.json.gz")
    assert select_items(warehouse, "item_id, label, categories, new") == [
        ("X1", "Ann's Kite", '[["Toys","Kites"]]', True),
        ("X2", "Drüm", None, None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("{u'asin': u'X1'}\n{'asin': 'X\n", "row 2: no item", marks=costly),
        ("{'asin': 'X1',\n 'title': 'Kite'}\n", "is not JSON"),
        ('[["X1", "Kite"],\n["X2", "Drum"]]\n', "is not a table"),
        ("{asin: 'X1', title: 'Kite'}\n{asin: 'X2', title: 'Drum'}\n", "is not a table"),
        ('<?xml version="1.0"?>\n<items>\n<item id="1"/>\n</items>\n', "is not a table"),
    ],
)
def test_read_table_other_notation_raises(tmp_path, content, message):
    (tmp_path / "meta.json").write_text(content)
    with pytest.raises(HiersqlError, match=message):
        read_table(tmp_path / "meta.json", ("item",), ())


@costly
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_load_long_field_is_intact(tmp_path, delimiter):
    text = "word,\n" * 600_000 + "end"
    content = f'item{delimiter}text\n1{delimiter}"{text}"\n2{delimiter}short\n'
    assert select_items(load_items(tmp_path, content)[0], "text") == [(text,), ("short",)]


@costly
@pytest.mark.parametrize("size", [17_000_000, 50_000_000])
def test_load_row_over_limit_raises_with_limit(tmp_path, size):
    with pytest.raises(HiersqlError, match="limit of 16 MB"):
        load_items(tmp_path, f"item,text\n1,short\n2,{'x' * size}\n3,short\n")


@costly
def test_read_table_unquoted_tabs_keep_late_quotes(tmp_path):
    rows = [("a", '12" mix'), *[("b", 'The "Best" Of')] * 300, ("c", '"Open'), ("d", 'Close"')]
    (tmp_path / "plays.tsv").write_text("user\titem\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert read_table(tmp_path / "plays.tsv").rows() == rows
