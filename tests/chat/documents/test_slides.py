import pptx
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from tests.office_files import saved, text_of


def test_slides_come_in_the_order_shown_with_titles_notes_tables_charts_and_groups():
    deck = pptx.Presentation()
    data, first = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (6, 1))
    first.shapes.title.text, first.placeholders[1].text = "Plans\vfor 2025", "One\nTwo"
    first.notes_slide.notes_text_frame.text = "Say hello"
    table = data.shapes.add_table(3, 2, 0, 0, 9, 9).table
    for index, text in enumerate(["A", "B", "x", "1", "", "2"]):
        table.cell(*divmod(index, 2)).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    chart = CategoryChartData()
    chart.categories = ["East"]
    chart.add_series("Q1", [2.5])
    data.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, chart)
    data.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    first.placeholders[1].text_frame.paragraphs[1].runs[0].font._element.set("strike", "sngStrike")
    data.element.set("show", "0")
    order = deck.element.sldIdLst
    order.append(order[0])
    assert text_of(saved(deck)).split("\n\n") == [
        *("[Slide 1: Plans for 2025]\nOne\n~~Two~~", "Notes: Say hello", "[Slide 2]\n(This slide is hidden.)"),
        "| A | B |\n| --- | --- |\n| x | 1 |\n| x | 2 |",
        *("Chart", "|  | Q1 |\n| --- | --- |\n| East | 2.5 |", "Grouped"),
    ]
