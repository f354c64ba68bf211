MESSAGES = {
    "forecast.cut_short": (
        "The time budget of {budget:g} s ran out after {steps:,} steps, so the verdict rests on those and on the heaviest batch read beyond them. A larger --time-budget covers more.",
        "{budget:g} 秒的时间预算在第 {steps:,} 步后用完，结论只依据这些步以及之后预读到的最重的批次。加大 --time-budget 可以覆盖更多。",
    ),
    "forecast.overtime": (
        "The job was still in the middle of a step, an evaluation or a generation long after the time budget of {budget:g} s. Give a larger --time-budget.",
        "远超 {budget:g} 秒的时间预算后，任务仍停在某一步训练、评估或生成之中。请加大 --time-budget。",
    ),
    "forecast.bounded": (
        "{count:,} batches were counted as the nearest heavier batch that was executed, which can only overstate them.",
        "有 {count:,} 个批次按已执行过的、最接近的更重批次计算，只会高估，不会低估。",
    ),
    "forecast.unbounded": (
        "{count:,} batches are heavier than any that was executed, so what they need is only estimated.",
        "有 {count:,} 个批次比所有已执行的批次都重，其需求只是估计值。",
    ),
    "forecast.hurried": (
        "To save time, some ranks were replayed only at the steps that set a record for length.",
        "为节省时间，部分 rank 只重放了长度创新高的那些步。",
    ),
    "forecast.endless_leak": (
        "Memory grows by {growth:size} a step and would fill the card at step {step:,}. Whether the job runs that long is not known.",
        "显存每步增长 {growth:size}，到第 {step:,} 步就会占满显卡。任务是否会运行那么久尚不清楚。",
    ),
    "forecast.decoding": (
        "Generation was executed at its first and last tokens. Memory that the growing cache leaves in pieces on the way is not counted.",
        "生成过程只执行了开头和结尾的 token；缓存逐步增长时留下的显存碎片未计入。",
    ),
    "forecast.guarded": (
        "The guard adapts to each batch, so the heaviest batches were executed under it, and the lighter ones are taken to fit.",
        "守护会随每个批次调整，因此只在守护下执行了最重的批次，较轻的批次视为放得下。",
    ),
    "forecast.irregular": (
        "The same batch took different memory from step to step, so steps were executed and not replayed.",
        "同样的批次在不同步里占用的显存不同，因此各步都是实际执行，而非重放。",
    ),
    "forecast.ranks": (
        "The batches of {ranks} of {world} ranks were followed. The others are taken to be no heavier.",
        "跟踪了 {world} 个 rank 中 {ranks} 个的批次，其余 rank 的批次视为不会更重。",
    ),
    "forecast.imitation_failed": (
        "The exception came in a step whose model call oomcast had only imitated, so it may be no fault of the script. Try again with --every-step.",
        "异常发生在 oomcast 只模拟、未实际调用模型的一步中，未必是脚本的问题。请加上 --every-step 再试。",
    ),
}
