"""Copying records into a location, from another one or from LangGraph's savers and stores."""
