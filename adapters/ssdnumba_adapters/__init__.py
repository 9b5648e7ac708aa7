"""Each module gives ssdnumba the conventions of one framework. Import only the one that you need."""
