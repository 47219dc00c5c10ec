"""What a workbook shows and calamine doesn't tell: percentages, errors, formulas with no value, and merged cells."""
