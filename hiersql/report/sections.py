"""The report's sections and their figures, in page order."""

from hiersql.report.charts import balance, campaigns, comparison, data, grids, selector, shop, similar

SECTIONS = {
    "Data": (data.FUNNEL, data.LONG_TAIL, data.SEGMENT_SIZES),
    "Recall and coverage": (grids.RECALL_COVERAGE,),
    "Aggregation": (grids.AGGREGATION, grids.SEGMENT_SHARE),
    "Balance": (balance.BALANCE,),
    "Similar segments": (similar.SIMILAR_SEGMENTS,),
    "Model comparison": (comparison.LADDER, comparison.FOLDS, comparison.HISTORY, comparison.TRIALS),
    "Repeats and revenue": (shop.PURCHASES, shop.REPEAT_NEW, shop.REVENUE),
    "Selector": (selector.SELECTOR_GAIN, selector.SELECTOR_CHOICES),
    "Campaigns": (campaigns.CAMPAIGN_EFFECT, campaigns.LINK_RATE, campaigns.CAMPAIGN_LIFT),
}
FIGURES = {figure.name: figure for figures in SECTIONS.values() for figure in figures}
