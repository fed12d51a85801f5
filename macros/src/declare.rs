//! The expression that builds a `Handler` from a signature and the attribute's keys.

use std::time::Duration;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Error, Result, ReturnType, Signature};

use crate::attribute::Attribute;
use crate::signature::{self, Argument};

/// Each of the user's types meets one trait bound, once, so that a mistake gives one error.
///
/// For a method, `service` is the `Arc` that `callee` names.
pub fn build_handler(
    attribute: TokenStream,
    signature: &Signature,
    callee: TokenStream,
    service: Option<&Ident>,
) -> Result<TokenStream> {
    let (attribute, arguments) =
        match (Attribute::parse(attribute), signature::arguments(signature)) {
            (Err(mut first), Err(second)) => {
                first.combine(second);
                return Err(first);
            }
            (attribute, arguments) => (attribute?, arguments?),
        };
    let takes_batch = arguments.iter().any(Argument::is_batch);
    if let Some(batch) = &attribute.batch
        && !takes_batch
    {
        let fix = "`batch` needs an argument written as `Batch<T>`, such as \
                   `orders: Batch<Json<Order>>`; add one, or remove `batch`";
        return Err(Error::new_spanned(&batch.written, fix));
    }

    // Hygienic, so that they cannot hide a function of the same name.
    let [declaration, returns, batch, handler] = ["declaration", "returns", "batch", "handler"]
        .map(|name| Ident::new(name, Span::mixed_site()));
    let (mut extractors, mut values) = (Vec::new(), Vec::new());
    for (index, argument) in arguments.iter().enumerate() {
        let other = format_ident!("argument_{index}", span = Span::mixed_site());
        let (value, extractor) = match argument {
            Argument::Batch { element } => (batch.clone(), quote!(argument::<#element, _>)),
            Argument::Other(ty) if takes_batch => (other, quote!(beside_batch::<#ty>)),
            Argument::Other(ty) => (other, quote!(argument::<#ty, _>)),
        };
        extractors.push(quote!(let #value = #declaration.#extractor();));
        values.push(value);
    }
    // The same tokens are the list of extractors, and the pattern for their values.
    let others = values.iter().filter(|value| **value != batch);
    let nested = others.rfold(quote!(()), |rest, value| quote!((#value, #rest)));

    let call = match service {
        None => quote!(#callee(#(#values),*)),
        Some(service) => quote!({
            let #service = ::core::clone::Clone::clone(&#service);
            async move { #callee(#(#values),*).await }
        }),
    };
    // A future that is not `Send` is reported at the function's name.
    let at_name = Span::call_site().located_at(signature.ident.span());
    let finish = match takes_batch {
        true => {
            quote_spanned!(at_name=> #declaration.batch(#batch, #nested, #returns, move |#batch, #nested| #call))
        }
        false => {
            quote_spanned!(at_name=> #declaration.single(#nested, #returns, move |#nested| #call))
        }
    };
    let (return_type, settings) = (return_type(signature, takes_batch), settings(&attribute));
    let name = signature.ident.unraw().to_string();
    Ok(quote! {
        let mut #declaration = <::rocketmq_actors::__private::Declaration as ::core::default::Default>::default();
        #(#extractors)*
        let #returns = #return_type;
        let #handler = #finish;
        #handler.named(#name) #settings
    })
}

fn return_type(signature: &Signature, takes_batch: bool) -> TokenStream {
    let private = quote!(::rocketmq_actors::__private);
    let check = if takes_batch { quote!(for_batch) } else { quote!(for_message) };
    match &signature.output {
        ReturnType::Default => quote!(#private::#check::<()>()),
        // `impl Display` cannot be named, only inferred.
        ReturnType::Type(_, ty) if signature::has_impl_trait(ty.to_token_stream()) => {
            quote!(#private::#check::<_>())
        }
        ReturnType::Type(_, ty) => {
            quote!(#private::WithError(#private::OnlyText(#private::#check::<#ty>())).best())
        }
    }
}

/// A call of the handler's own method for each key.
fn settings(attribute: &Attribute) -> TokenStream {
    let mut calls = TokenStream::new();
    let mut set = |method: &str, value: Option<TokenStream>| {
        let method = Ident::new(method, Span::call_site());
        calls.extend(value.map(|value| quote!(.#method(#value))));
    };
    set("topic", Some(attribute.topics.clone()));
    set("tag", attribute.tag.clone());
    set("sql", tokens(attribute.sql.as_ref()));
    set("timeout", duration(attribute.timeout));
    if let Some(retry) = &attribute.retry {
        set("retry_attempts", tokens(retry.attempts));
        set("retry_backoff", duration(retry.backoff));
        set("retry_max_backoff", duration(retry.max_backoff));
    }
    if let Some(breaker) = &attribute.breaker {
        set("breaker", tokens(Some(breaker.is_on)));
        set("breaker_failure_rate", tokens(breaker.failure_rate));
        set("breaker_min_calls", tokens(breaker.min_calls));
        set("breaker_patience", duration(breaker.patience));
    }
    let choice = |retries| if retries { quote!(Retry) } else { quote!(DeadLetter) };
    let choice = attribute.retries_undecodable.map(choice);
    set("on_undecodable", choice.map(|it| quote!(::rocketmq_actors::OnUndecodable::#it)));
    if let Some(batch) = &attribute.batch {
        set("batch_size", tokens(batch.size));
        set("batch_bytes", tokens(batch.bytes));
        set("batch_wait", duration(batch.wait));
    }
    calls
}

fn duration(value: Option<Duration>) -> Option<TokenStream> {
    value.map(|value| {
        let (seconds, nanos) = (value.as_secs(), value.subsec_nanos());
        quote!(::core::time::Duration::new(#seconds, #nanos))
    })
}

fn tokens(value: Option<impl ToTokens>) -> Option<TokenStream> {
    value.map(ToTokens::into_token_stream)
}
