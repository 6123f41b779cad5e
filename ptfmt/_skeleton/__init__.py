"""Skeletons: reserving a checkpoint's space, filling it in place, and sealing it.

A module imports only those below it:

    specs        the JSON that describes a skeleton
    creating     `create`
    resuming     taking up what an earlier `create` left
    from_npy     filling a tensor from a .npy file
    unsealing    `unseal`
    finalizing   `finalize`
    attaching    recognising a skeleton when it is opened
    edits        noticing a change to the structure, which is never written
    patch        which records of a whole file were unsealed
    stores       the stores that keep unfilled bytes from passing as data
    session      one handle's writes and flushes, in the order that survives a kill
    assignment   checking assigned values, and writing them
    journal      the record of what is filled
    gaps         describing what is unfilled as a few indices
    coverage     which bytes are filled
    index        finding the regions that meet another
    regions      the bytes of one view

Opening an ordinary file imports none of them.
"""
