import random
from dataclasses import replace

import pytest

import gpro_data
from gpro_data.core.records import Fact, Kind, Question, Reply
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.curation.curriculum.needs import Mined, working_helps
from gpro_data.curation.curriculum.targets import Material, choose_targets, held_responses, look_ups
from gpro_data.prompts.templates import builtin_template
from support.chat_server import completion
from support.datasets import digit_rows, write_jsonl

PLAIN = AskSettings(prompt=builtin_template("plain"), max_new_tokens=64, image_fit=ImageFit(max_pixels=3136))
WORKED, LUCKY = "The rows hold 2 and 3. 2 + 3 = 5.", "I see many rows here. There are 5."
TOWNS = ["Oslo", "Quito", "Accra", "Hanoi", "Perth", "Turin", "Dakar"]


def nobody(questions, settings, label):
    return {}


def replying(text):
    return lambda questions, *_: {each.input_id: Reply(text, "stop", None) for each in questions}


def origins(rows, mined, ask=nobody):
    return [[target.origin for target in each] for each in choose_targets(rows, "auto", mined, PLAIN, ask)]


def weather(count):
    """Look-ups that fail by perception, and sums that fail either way. No wording is the chart generator's."""
    rng, rows = random.Random(0), []
    for number in range(count):
        town, other = rng.sample(TOWNS, 2)
        if number % 2:
            question, solution = f"Rainfall in {town} in 19{number}?", f"{town} had 5. The answer is 5."
            kind = rng.choice([Kind.PERCEPTION, Kind.SOLVED])
        else:
            question, solution = f"Combined rainfall of {town} plus {other} in 19{number}?", WORKED
            kind = rng.choice([Kind.PERCEPTION, Kind.REASONING, Kind.REASONING, Kind.SOLVED])
        rows.append(Material(Question(question, ("5",)), kind, data_solution=solution))
    return rows


def answered(rows, response, right=lambda question: False):
    return [Mined(row.question, response, right(row.question)) for row in rows]


def test_like_questions_get_like_targets_whatever_their_own_label():
    rows = weather(160)
    chosen = choose_targets(rows, "auto", answered(rows, "4"), PLAIN, nobody)
    assert {each[0].text for each in chosen[::2]} == {WORKED}
    assert {each[0].text.partition(" ")[2] for each in chosen[1::2]} == {"had 5."}


def test_without_labels_every_solution_is_learned_whole():
    rows = [Material(row.question, Kind.UNLABELLED, data_solution=row.data_solution) for row in weather(60)]
    assert origins(rows, answered(rows, "4")) == [["data"]] * 60


def test_causes_for_the_look_ups_alone_do_not_take_the_working_from_other_rows():
    rows = weather(160)
    rows = [replace(row, kind=Kind.UNLABELLED) if row.kind is Kind.REASONING else row for row in rows]
    assert origins(rows, answered(rows, "4")) == origins(weather(160), answered(rows, "4"))


@pytest.mark.parametrize(("every", "rest"), [(4, []), (160, ["answer"])])
def test_bare_answers_never_undo_the_working_that_like_rows_teach(every, rest):
    rows = [row if n % (2 * every) == 0 else Material(row.question, row.kind) for n, row in enumerate(weather(160))]
    found = origins(rows, answered(rows, "4"))
    assert (found[0], found[2], found[1]) == (["data"], rest, ["answer"])


def test_the_bare_gold_is_the_target_only_where_an_experiment_shows_that_working_does_not_help():
    rows = [Material(row.question, Kind.UNLABELLED, right_responses=[WORKED]) for row in weather(120)]

    def needs_a_sum(question):
        return "plus" in question.text

    def ask(questions, settings, label):
        assert settings.prompt == builtin_template("brief") or not questions
        return {q.input_id: Reply("4" if needs_a_sum(q) else "5", "stop", 2) for q in questions}

    found = origins(rows, answered(rows, "Let me add the rows up first.", needs_a_sum), ask)
    assert found == [["student"], ["answer"]] * 60


@pytest.mark.parametrize(
    ("question", "kind", "teacher", "expected"),
    [
        (Question("How many?", ("5",)), Kind.REASONING, WORKED, ["teacher", "student"]),
        (Question("How many?", ("5",)), Kind.SOLVED, WORKED, ["student", "teacher"]),
        (Question("How many?", ("5",)), Kind.REASONING, "2 + 2 = 4. The answer is 4.", ["student"]),
        (Question("How many?", ("5",)), Kind.REASONING, "2 + 2 = 5. The answer is 5.", ["student"]),
        (Question("How many?", ("5",), ("4", "5")), Kind.REASONING, None, []),
        (Question("How many?", ("5",), ("4", "5")), Kind.SOLVED, WORKED, ["teacher", "student"]),
        (Question("Are there 4 or 5?", ("5",)), Kind.REASONING, None, []),
        (Question("Is it full?", ("yes",)), Kind.REASONING, None, []),
    ],
)
def test_luck_never_outranks_a_solution_and_a_guess_is_no_target(question, kind, teacher, expected):
    rows = [
        Material(
            question, kind, [LUCKY, "I see many rows here. Yes, it is."][question.answers == ("yes",) :][:1], teacher
        )
    ]
    assert origins(rows, answered(rows, LUCKY)) == [expected]


@pytest.mark.parametrize(
    ("response", "right", "target"),
    [
        ("Let me add the rows up first.", False, "2 + 3 = 5.\n\\boxed{5}"),
        ("Let me add the rows up first.", True, "Add up what the two towns had. 2 + 3 = 5.\n\\boxed{5}"),
        ("4", False, "Add up what the two towns had. 2 + 3 = 5. Together they had 5.\n\\boxed{5}"),
    ],
    ids=["its working does not pay", "it does", "it writes none"],
)
def test_a_solution_is_condensed_only_for_a_student_whose_own_words_do_not_pay(response, right, target):
    solution = "Add up what the two towns had. 2 + 3 = 5. Together they had 5."
    rows = [Material(row.question, Kind.REASONING, data_solution=solution) for row in weather(20)]
    mined = answered(rows, response, lambda question: right)
    assert own_target(rows[0], "think", mined, replying("4")) == target


def own_target(row, prompt="plain", mined=None, ask=nobody):
    settings = PLAIN.model_copy(update={"prompt": builtin_template(prompt)})
    (targets,) = choose_targets([row], "auto", mined or answered([row], WORKED), settings, ask)
    return targets[0].text if targets else None


@pytest.mark.parametrize(
    ("response", "prompt", "target"),
    [
        ("Add the prices:\n$2 + $3 = $5\nSo Kim needs $5.", "plain", "Add the prices:\n$2 + $3 = $5"),
        ("1. Sort.\n2. The middle one is 5.\nThe median is 5.", "plain", "1. Sort.\n2. The middle one is 5."),
        ("Add them. 2 + 3 = 5. So in all there are \\boxed{5} of them.", "think", "Add them. 2 + 3 = 5.\n\\boxed{5}"),
        ("Read them.\n7, 3, 5\nThe median is 5.", "plain", None),  # The list only happens to end with it.
        ("Find those equal to 5. I count 5 of them. So it is 5.", "plain", "Find those equal to 5. I count 5 of them."),
        ("Oslo had 5. Times one: 5 * 1 = 5.", "plain", None),
        ("<think>Add them. 2 + 3 = 5. That is all.</think> It is 5.", "plain", None),
    ],
)
def test_working_stops_where_it_has_found_the_answer(response, prompt, target):
    row = Material(Question("How many?", ("5",)), Kind.SOLVED, [response])
    assert own_target(row, prompt) == (target or response)


@pytest.mark.parametrize(
    ("gold", "response", "target"),
    [
        ("7.60", "Multiply:\n$2 * 3.8 = $7.20\nShe spent $7.20.", "Multiply:\n$2 * 3.8 = $7.60"),
        ("34", "Subtract. 47 - 13 = 34. Add. 34 + 13 = 47. It is 47.", "Subtract. 47 - 13 = 34"),
        ("9", "Add. 2 + 3 = 6. Add more. 6 + 3 = 8.", None),  # It rests on a false step.
        ("7", "Divide. 31 / 5 = 6.", None),  # Near is not right.
        ("apple", "Add. 2 + 3 = 6.", None),
    ],
)
def test_a_wrong_response_is_mended_only_if_its_own_calculation_gives_the_gold(gold, response, target):
    assert own_target(Material(Question("What?", (gold,)), Kind.UNLABELLED, wrong_responses=[response])) == target


@pytest.mark.parametrize(("solved", "kept"), [(10, "yes"), (18, "I add them. 2 + 3 = 5. So yes.")])
def test_words_are_dropped_only_where_the_student_does_no_better_than_guessing(solved, kept):
    row = Material(Question("Is it odd?", ("yes",)), Kind.SOLVED, ["I add them. 2 + 3 = 5. So yes."])
    mined = [Mined(row.question, WORKED, number < solved) for number in range(20)]
    assert own_target(row, mined=mined, ask=replying("I cannot help adding them. So it is yes.")) == kept


@pytest.mark.parametrize(
    ("solved", "cut_off", "helps"),
    [
        ((0.5, 0), False, [True, False]),  # The second kind gains nothing for its length.
        ((0.5, 0.03), False, [True, False]),  # Nor is a rare success worth it.
        ((0.07, 0.07), False, [True, True]),  # Small gains on every kind add up to too much to lose.
        ((0, 0), False, [False, False]),
        ((0, 0), True, [True, True]),  # The cap is too low to tell.
    ],
)
def test_working_is_kept_where_it_pays_for_its_length(solved, cut_off, helps):
    questions = [Question(text, ("5",)) for text in ("What is the sum?", "How likely is rain?")]
    mined = [
        Mined(question, WORKED, number * 37 % 100 < 100 * share, cut_off)
        for number in range(200)
        for question, share in zip(questions, solved, strict=True)
    ]
    assert working_helps(mined, replying("9"), questions) == helps


@pytest.mark.parametrize("seed", range(5))
def test_the_luck_of_single_rows_does_not_part_like_questions(seed):
    draw, goods = random.Random(seed), ["figs", "nails", "wool", "tea", "rice", "soap", "ink"]
    solved = {"How much did the shop in {} earn from {} and {}?": 0.3, "Is {} likelier to sell {} or {}?": 0}
    mined = [
        Mined(Question(form.format(draw.choice(TOWNS), *draw.sample(goods, 2)), ("5",)), WORKED, number < 60 * share)
        for form, share in solved.items()
        for number in range(60)
    ]
    questions = [each.question for each in mined] * 20  # More than are compared at once.
    assert working_helps(mined, replying("9"), questions) == ([True] * 60 + [False] * 60) * 20


@pytest.mark.parametrize(
    ("kind", "greedy", "ending", "luck", "shortened"),
    [
        (Kind.SOLVED, "Add them:\n2 + 3 = 5\nKim needs 5.", "stop", [], "Add them:\n2 + 3 = 5"),
        (Kind.UNLABELLED, "Add them:\n2 + 4 = 7\nKim needs 7.", "stop", [], "Add them:\n2 + 4 = 7"),
        (Kind.UNLABELLED, "Add them:\n2 + 4 = 6\nKim needs 9.", "stop", [], "Add them:\n2 + 4 = 6\nKim needs 9."),
        (Kind.UNLABELLED, "Add them:\n2 + 4 = 6\nKim needs 6", "length", [], None),
        (Kind.UNLABELLED, "Add them:\n2 + 4 = 7\nKim needs 7.", "stop", [WORKED], "not held"),
        (Kind.UNLABELLED, "7", "stop", [], "not held"),
    ],
)
def test_a_row_with_nothing_new_to_teach_holds_the_students_own_working(kind, greedy, ending, luck, shortened):
    right = [greedy] if kind is Kind.SOLVED else luck
    rows = [Material(Question("How many?", ("5",)), kind, right, greedy=Reply(greedy, ending, None))]
    (held,) = held_responses(rows, choose_targets(rows, "auto", answered(rows, WORKED), PLAIN, nobody), PLAIN.prompt)
    assert held == (None if shortened == "not held" else (greedy, shortened))


@pytest.mark.parametrize(("solutions", "held"), [(2, 38), (10, 0)])
def test_nothing_is_held_where_there_are_solutions_to_learn_from(solutions, held):
    failed = Material(Question("How many?", ("5",)), Kind.UNLABELLED, greedy=Reply("Add them. 2 + 4 = 6.", "stop", 9))
    rows = [replace(failed, data_solution=WORKED)] * solutions + [failed] * (40 - solutions)
    targets = choose_targets(rows, "auto", answered(rows, WORKED), PLAIN, nobody)
    assert sum(map(bool, held_responses(rows, targets, PLAIN.prompt))) == held


def test_a_perception_failures_facts_become_questions_once():
    facts = [Fact("Oslo?", "2"), Fact("Quito?", "3")]
    rows = [
        Material(Question(text, ("5",)), kind, facts=facts)
        for text, kind in [("Sum?", Kind.REASONING), ("Total?", Kind.PERCEPTION), ("Oslo?", Kind.PERCEPTION)]
    ]
    assert look_ups(rows, "\\boxed") == [[], [("Quito?", "3", "\\boxed{3}")], []]


def test_a_student_that_fails_is_given_the_gold_as_a_hint_once(serve, tmp_path):
    def respond(request):
        if "right answer is" not in request.text:
            return completion("Let me count the dots. I make it \\boxed{9}.")
        gold = request.text.partition("right answer is ")[2][0]
        if gold == "1":
            return completion("I was told that it is 1. So it is \\boxed{1}.")
        if gold == "2":
            return completion("I see 8 dots here. So there are 2. \\boxed{2}")
        return completion(f"One dot stands apart. 1 + {int(gold) - 1} = {gold}. \\boxed{{{gold}}}")

    server, rows = serve(respond), [row | {"solution": None} for row in digit_rows(tmp_path, 8)]
    gpro_data.mine("qwen2.5-vl-3b", write_jsonl(tmp_path / "rows.jsonl", rows), rollouts=0, servers=[server.url])
    built = gpro_data.build_curriculum()
    assert built.manifest.target_origins == {"hinted student": 4, "held": 4}
    server.close()
    assert gpro_data.build_curriculum().manifest == built.manifest


def test_a_served_model_that_may_charge_is_not_asked(serve, tmp_path):
    server = serve(lambda request: completion("Let me count the dots. I make it \\boxed{9}."))
    gpro_data.mine(
        "gpt-4o", write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 4)), rollouts=0, servers=[server.url]
    )
    manifest = gpro_data.build_curriculum().manifest
    assert len(server.requests) == 4 and any("could not be asked" in note for note in manifest.notes)
