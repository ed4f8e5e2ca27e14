"""PDFs, web pages and workbooks as text and rows of cells.

Only the confined process runs these readers, so nothing here may import LangChain.
"""
