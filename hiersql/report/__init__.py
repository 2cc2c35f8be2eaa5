"""Charts of a warehouse's tables, and the HTML report that contains them."""
