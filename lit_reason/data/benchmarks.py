"""The benchmarks that load by name."""

from dataclasses import dataclass

_BBH_TASKS = """
    boolean_expressions causal_judgement date_understanding disambiguation_qa dyck_languages formal_fallacies
    geometric_shapes hyperbaton logical_deduction_five_objects logical_deduction_seven_objects
    logical_deduction_three_objects movie_recommendation multistep_arithmetic_two navigate object_counting
    penguins_in_a_table reasoning_about_colored_objects ruin_names salient_translation_error_detection snarks
    sports_understanding temporal_sequences tracking_shuffled_objects_five_objects
    tracking_shuffled_objects_seven_objects tracking_shuffled_objects_three_objects web_of_lies word_sorting
"""


@dataclass(frozen=True)
class Benchmark:
    """A data set on the Hugging Face Hub. `train` and `test` are the splits to train and to evaluate on."""

    hub_id: str
    question: str
    answer: str
    train: str | None = None
    test: str | None = "test"
    configs: tuple[str | None, ...] = (None,)
    unrated: tuple[float, ...] = ()  # difficulties that stand for "not rated"


BENCHMARKS = {
    "deepmath": Benchmark("zwhe99/DeepMath-103K", "question", "final_answer", "train", None, unrated=(-1, 0)),
    "dapo": Benchmark("open-r1/DAPO-Math-17k-Processed", "prompt", "solution", "train", None, configs=("en",)),
    "gsm8k": Benchmark("openai/gsm8k", "question", "answer", "train", configs=("main",)),
    "math500": Benchmark("HuggingFaceH4/MATH-500", "problem", "answer"),
    "aime24": Benchmark("HuggingFaceH4/aime_2024", "problem", "answer", test="train"),
    "aime25": Benchmark("math-ai/aime25", "problem", "answer"),
    "amc23": Benchmark("math-ai/amc23", "question", "answer"),
    "minerva": Benchmark("math-ai/minervamath", "question", "answer"),
    "olympiad": Benchmark("math-ai/olympiadbench", "question", "final_answer"),
    "polymath": Benchmark("zwhe99/pm-en", "question", "answer"),
    "gpqa": Benchmark("Idavidrein/gpqa", "Question", "Correct Answer", test="train", configs=("gpqa_diamond",)),
    "mmlu_stem": Benchmark("TIGER-Lab/MMLU-STEM", "question", "answer"),
    "bbh": Benchmark("SaylorTwift/bbh", "input", "target", configs=tuple(_BBH_TASKS.split())),
}
