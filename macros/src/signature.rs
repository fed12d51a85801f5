//! Checks what the text of a handler's signature can show. The compiler checks its types.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{
    Error, FnArg, GenericArgument, PathArguments, Receiver, Result, Safety, Signature, Type,
};

pub enum Argument<'a> {
    /// `Batch<element>`.
    Batch {
        element: &'a Type,
    },
    Other(&'a Type),
}

impl Argument<'_> {
    pub fn is_batch(&self) -> bool {
        matches!(self, Self::Batch { .. })
    }
}

/// The arguments of a function that can be a handler.
pub fn arguments(signature: &Signature) -> Result<Vec<Argument<'_>>> {
    const GENERIC: &str = "a handler cannot be generic; name concrete types, and put shared logic \
                           in a generic function that the handler calls";
    if signature.asyncness.is_none() {
        let fix = "a handler must be async; write `async fn`";
        return Err(Error::new_spanned(signature.fn_token, fix));
    }
    if let Safety::Unsafe(token) = &signature.safety {
        return Err(Error::new_spanned(token, "a handler cannot be unsafe; remove `unsafe`"));
    }
    // Lifetimes wait, since the reference that uses one is the better thing to report.
    if signature.generics.params.len() > signature.generics.lifetimes().count() {
        return Err(Error::new_spanned(&signature.generics, GENERIC));
    }

    let mut arguments = Vec::new();
    for input in &signature.inputs {
        let typed = match input {
            FnArg::Typed(typed) => typed,
            FnArg::Receiver(receiver) if is_shared(receiver) => continue,
            FnArg::Receiver(_) => {
                let fix = "calls of a handler run at the same time, so it takes `&self` or \
                           `self: Arc<Self>`; put what it changes behind a `Mutex`";
                return Err(Error::new_spanned(input, fix));
            }
        };
        let ty = &*typed.ty;
        if has_impl_trait(ty.to_token_stream()) {
            return Err(Error::new_spanned(ty, GENERIC));
        }
        if let Some(reference) = reference_in(ty) {
            let fix = "a handler takes its arguments by value; write `Message`, `String` or \
                       `Bytes` for the message, `Batch<T>` for many, or `State<T>` for a shared \
                       value";
            return Err(Error::new_spanned(reference, fix));
        }
        arguments.push(match batch_element(ty) {
            Some(_) if arguments.iter().any(Argument::is_batch) => {
                let fix =
                    "a handler takes one `Batch`; join them, as in `Batch<(Message, Json<T>)>`";
                return Err(Error::new_spanned(ty, fix));
            }
            Some(element) => Argument::Batch { element },
            None => Argument::Other(ty),
        });
    }
    if !signature.generics.params.is_empty() {
        return Err(Error::new_spanned(&signature.generics, GENERIC));
    }
    Ok(arguments)
}

fn is_shared(receiver: &Receiver) -> bool {
    let words = Vec::from_iter(receiver.to_token_stream().into_iter().map(|it| it.to_string()));
    let has = |word: &str| words.iter().any(|it| it == word);
    has("Arc") || (has("&") && !has("mut"))
}

/// A reference where an extractor belongs. One inside an extractor, as in `State<&'static str>`,
/// may be right.
fn reference_in(ty: &Type) -> Option<&Type> {
    match ty {
        Type::Reference(_) => Some(ty),
        Type::Group(group) => reference_in(&group.elem),
        Type::Tuple(tuple) => tuple.elems.iter().find_map(reference_in),
        _ => reference_in(batch_element(ty)?),
    }
}

pub fn has_impl_trait(ty: TokenStream) -> bool {
    ty.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == "impl",
        TokenTree::Group(group) => has_impl_trait(group.stream()),
        _ => false,
    })
}

/// The `T` of a type that is written `Batch<T>`, with or without a path.
fn batch_element(ty: &Type) -> Option<&Type> {
    match ty {
        Type::Group(group) => batch_element(&group.elem),
        Type::Path(ty) => {
            let last = ty.path.segments.last().filter(|last| last.ident == "Batch")?;
            let PathArguments::AngleBracketed(generics) = &last.arguments else { return None };
            match generics.args.first()? {
                GenericArgument::Type(element) => Some(element),
                _ => None,
            }
        }
        _ => None,
    }
}
