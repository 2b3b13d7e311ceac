import numpy as np
import pandas as pd
import pytest

from lightning_dp.recipes.errors import RecipeError
from lightning_dp.recipes.recommender import RatingsData, files
from lightning_dp.recipes.recommender.catalogue import ItemFacts, read_catalogue

TWEETS = "1::0104257::8::1364690142\n1::1853728::7::1366576639\n2::0104257::10::1364690142\n"
LENS = "1::31::4::97830\n1::1029::3::97830\n2::31::5::97830\n"
TABLE = "user,item,rating\n1,31,4\n1,1029,3.5\n2,31,5\n"


def write(path, text):
    path.write_bytes(text.encode())
    return path


def load(path, **options):
    return RatingsData(str(path), **{"test_fraction": 0, "hash_buckets": 64, **options})


def likes(data):
    return (data.examples.margins >= 0).tolist()


@pytest.mark.parametrize(
    ("name", "text", "options", "top"),
    [
        ("ratings.dat", TWEETS, {}, 10),
        ("ratings.dat", LENS, {}, 5),
        ("u.data", LENS.replace("::", "\t"), {}, 5),
        ("Ratings.CSV", TABLE.replace("user,item", "userId,movieId"), {}, 5),
        ("ratings.csv", TABLE, {"scale": 5}, 5),
        ("ratings.csv", "user_id,item_id,click\na,x,1\na,y,0\nb,x,TRUE\n", {}, 1),
        ("ratings.dat", TWEETS.replace("0104257", "9"), {"scale": 10}, 10),
    ],
)
def test_the_format_or_an_option_says_what_a_like_is(tmp_path, name, text, options, top):
    for path in (write(tmp_path / name, text), tmp_path):
        data = load(path, **options)
        assert (data.scale.top, likes(data), data.users) == (top, [True, False, True], 2)


def test_low_ratings_do_not_change_the_scale(tmp_path):
    assert likes(load(write(tmp_path / "ratings.dat", "1::0104257::4::0\n2::0104257::5::0\n"))) == [False, False]


def test_columns_and_threshold_can_be_named(tmp_path):
    path = write(tmp_path / "log.csv", "who,what,marks\na,x,69\na,y,70\n")
    data = load(path, user_column="who", item_column="what", feedback_column="marks", scale=100, like_threshold=70)
    assert likes(data) == [False, True]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";").replace(".", ","),
        "Ratings, March\n\n" + TABLE.upper().replace("\n2", "\n,,\n2"),
        "Rating\tItem ID\tUser ID\n4.0\t031\t1\n3.5\t1029\t001\n5\t31.0\t2\n",
    ],
)
def test_a_spreadsheets_copy_reads_like_the_clean_file(tmp_path, text):
    clean, saved = (load(write(tmp_path / "a.csv", content), scale=5).examples for content in (TABLE, text))
    np.testing.assert_equal(vars(saved), vars(clean))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TABLE, {}, "does not say what its ratings are out of.*--data.scale"),
        (LENS + "3::31::8::0\n", {}, "line 4: `rating` is '8'.*MovieLens.*--data.scale"),
        (TWEETS + "3::31::4::0\n", {}, "line 4: `item` is '31'.*MovieTweetings.*--data.scale"),
        (TWEETS + "3::0104257\n", {}, "line 4: expected `user::item::rating"),
        (LENS + "3::31::4::0::x\n", {}, "line 4: .*Only a user, an item, a rating and a time"),
        (TABLE + "3,31,\n", {"scale": 5}, "line 5: `rating` is empty"),
        (TABLE + "3,31,-1\n", {"scale": 5}, "line 5: `rating` is '-1'"),
        (TABLE + ",31,4\n", {"scale": 5}, "line 5: `user` is missing"),
        (TABLE + "3,1.23E+11,4\n", {"scale": 5}, "line 5: `item` is rounded"),
        ("user,item,click\n1,2,3\n", {}, "line 2: `click` is '3'"),
        ("user,item,click\n1,2,1\n", {"scale": 5}, "has a column of clicks"),
        ("user,item,click,rating\n1,2,1,4\n", {}, "either `click` or `rating`.*--data.feedback_column"),
        ("user,item,time\n1,2,3\n", {}, "--data.feedback_column"),
        ("a,b,c\n1,2,3\n", {}, "--data.user_column"),
        ("user,item,click\n", {}, "has no ratings"),
        (LENS, {"like_threshold": 8}, "`data.like_threshold` must be above 0 and at most 5"),
        (LENS, {"unit": "row"}, "cannot be `row`: a rating enters"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, options, message):
    with pytest.raises(RecipeError, match=message):
        load(write(tmp_path / "ratings.txt", text), **options)


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "ratings.dat").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(RecipeError, match="too large"):
        load(tmp_path)


def test_a_folder_must_hold_one_ratings_file(tmp_path):
    with pytest.raises(RecipeError, match="holds none of"):
        load(tmp_path)
    write(tmp_path / "ratings.dat", LENS)
    write(tmp_path / "ratings.csv", TABLE)
    with pytest.raises(RecipeError, match="holds both"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "genres"),
    [
        ("movies.dat", "031::Misérables (1995)::Drama|War\n".encode("latin-1"), {"drama", "war"}),
        ("movies.csv", b'movieId,title,genres\n31,"2001, A (1995)",Drama|War\n', {"drama", "war"}),
        ("u.item", b"31|A (1995)|01-Jan-1995||link|0|1|1\n", {"1", "2"}),
        ("items.csv", b"Item;Year\n31;1995\n", set()),
    ],
)
def test_catalogues_give_genres_and_years(tmp_path, name, content, genres):
    (tmp_path / name).write_bytes(content)
    assert read_catalogue(tmp_path / name) == {"31": ItemFacts(genres, 1995)}


def test_only_a_published_folders_catalogue_is_public_unasked(tmp_path):
    catalogue = write(tmp_path / "movies.csv", "item\n31\n")
    ratings = write(tmp_path / "ratings.csv", TABLE)
    assert load(tmp_path, scale=5).items.listed == []
    assert load(ratings, scale=5, catalogue=str(catalogue)).items.listed == ["31"]
    write(ratings, TABLE.replace("user,item", "userId,movieId"))
    assert load(ratings).items.listed == []
    assert load(tmp_path).items.listed == []  # a private export can have MovieLens' CSV layout
    write(tmp_path / "movies.dat", "31::A film (1995)::Drama\n")
    assert load(tmp_path).examples.places[:, 0].astype(bool).tolist() == [False, True, False]  # 1029 is hashed


LOG = pd.DataFrame(
    {"who": [1, 2, 3, 3], "item": [5, 5, 6, 987654], "rating": [4, 3, 5, 5], "time": range(4), "genres": list("aabc")}
)


@pytest.mark.parametrize(
    "part",
    [
        LOG,
        LOG[2:],
        LOG[2:][["item", "rating"]],
        LOG[2:][["time", "item", "genres"]],
        LOG[2:][["who", "item"]].assign(note="copied"),
        LOG[["item", "genres"]],
        LOG[["item"]],
        LOG[["item"]].drop_duplicates()[::-1],
    ],
)
def test_no_part_of_the_ratings_passes_for_a_public_catalogue(tmp_path, part):
    LOG.to_csv("log.csv", index=False)
    part.to_csv("items.csv", index=False, sep=";")
    part.to_parquet("items.parquet", index=False)
    for catalogue in ("items.csv", "items.parquet"):
        with pytest.raises(RecipeError, match="published without noise"):
            load("log.csv", user_column="who", scale=5, catalogue=catalogue)


@pytest.mark.parametrize("text", [LENS, LENS.replace("::97830", ""), "31::4::97830\n"])
def test_ratings_with_no_header_do_not_pass_for_a_catalogue(tmp_path, text):
    write(tmp_path / "ratings.dat", LENS)
    write(tmp_path / "movies.dat", text)
    with pytest.raises(RecipeError, match="as in a list of ratings"):
        load(tmp_path)


def test_a_public_catalogue_may_share_its_genres_with_the_ratings():
    LOG.to_parquet("log.parquet")
    pd.DataFrame({"item": [5, 6, 7], "genres": list("abc"), "link": "x"}).to_csv("items.csv")
    assert load("log.parquet", user_column="who", scale=5, catalogue="items.csv").items.listed == ["5", "6", "7"]


def test_a_ratings_side_depends_on_its_user_and_item_alone(tmp_path):
    lines = [f"{user}::{item}::4::0\n" for user in range(50) for item in range(40)]
    whole, part = (load(write(tmp_path / "a.dat", "".join(kept)), test_fraction=0.1) for kept in (lines, lines[:99:-1]))
    assert 0.08 < whole.in_test.mean() < 0.12
    assert part.in_test.tolist() == whole.in_test[:99:-1].tolist()
